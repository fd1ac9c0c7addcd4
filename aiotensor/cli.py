"""The command line: its arguments, and its exit status. `_commands` does the work.

Importing torch takes seconds, which `--help` or a mistyped option should not cost. So a command
imports it only once its arguments are known to be good. A failure is one line on stderr.
"""

import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from aiotensor._commands.terminal import one_line
from aiotensor._commands.tls import Tls

app = typer.Typer(
    help="Serve PyTorch code, look into a running server, and check this machine.",
    add_completion=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _file(help: str) -> object:
    return typer.Option(help=help, exists=True, dir_okay=False, rich_help_panel="TLS")


def _flag(name: str, help: str) -> object:
    return typer.Option(name, help=help, rich_help_panel="TLS")


Cert = Annotated[Path | None, _file("This end's certificate chain (PEM).")]
Key = Annotated[Path | None, _file("Its private key, unless that is in the same file.")]
NoTls = Annotated[bool, _flag("--no-tls", "Go off loopback without TLS: the network is trusted.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Level(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"
    CRITICAL = "critical"


def _host_and_port(text: str) -> tuple[str, int]:
    """There is no default host, so a port is never opened to more than was meant."""
    match = re.fullmatch(r"(?:\[([^\s\[\]]+)\]|([^\s:/\[\]]+)):([0-9]{1,5})", text.strip())
    if match is None or int(match[3]) > 65535:
        advice = "as in 127.0.0.1:9100, [::1]:9100, or 0.0.0.0:9100 for every interface"
        raise typer.BadParameter(f"{text!r} is not HOST:PORT, {advice}", param_hint="--metrics")
    return match[1] or match[2], int(match[3])


@app.command()
def serve(
    service: Annotated[
        str,
        typer.Argument(metavar="MODULE:SERVICE", help="As in app:service or src/app.py:service."),
    ],
    address: Annotated[
        str | None,
        typer.Option(help="unix://PATH or tcp://HOST:PORT. By default a private Unix socket."),
    ] = None,
    workers: Annotated[
        int,
        typer.Option(min=0, help="Supervised worker processes. With 0, this one does the work."),
    ] = 0,
    init: Annotated[
        str | None,
        typer.Option(metavar="[MODULE:]FUNCTION", help="Runs first wherever the handlers run."),
    ] = None,
    devices: Annotated[
        str | None, typer.Option(help="The workers' devices, as in 0,1 or cpu. By default all.")
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="[MODULE:]TYPE", help="Accept a type that no signature names."),
    ] = None,
    drain: Annotated[
        float, typer.Option(min=0.001, metavar="SECONDS", help="How long calls get after SIGTERM.")
    ] = 10,
    stuck_timeout: Annotated[
        float | None,
        typer.Option(
            min=0.001,
            metavar="SECONDS",
            help="How long a call may run on after its caller has gone. By default 300.",
        ),
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Serve /metrics and /healthz there, by HTTP."),
    ] = None,
    log_level: Annotated[
        Level | None,
        typer.Option(case_sensitive=False, help="The lowest level to log. By default info."),
    ] = None,
    debug: Annotated[
        bool,
        typer.Option(
            "--debug",
            envvar="AIOTENSOR_DEBUG",
            help="Log the lines that block the loop on a device, and show tracebacks.",
        ),
    ] = False,
    cert: Cert = None,
    key: Key = None,
    ca: Annotated[Path | None, _file("Require callers' certificates, signed by this.")] = None,
    no_tls: NoTls = False,
) -> None:
    """Serve a service until SIGTERM, then drain. SIGHUP reloads the workers.

    TCP takes its secret from AIOTENSOR_SECRET.
    """
    if devices is not None and not workers:
        raise typer.BadParameter("it places workers, so needs --workers", param_hint="--devices")
    ssl = Tls(cert, key, ca, off=no_tls).for_server()
    port = None if metrics is None else _host_and_port(metrics)
    from aiotensor._commands import serving

    arguments = serving.Arguments(
        service,
        address,
        workers,
        init,
        devices,
        allow or [],
        drain,
        ssl,
        stuck_timeout,
        port,
        log_level and log_level.name,
    )
    serving.run(arguments, debug)


@app.command()
def inspect(
    address: Annotated[str, typer.Argument(help="unix://PATH or tcp://HOST:PORT.")],
    json: Json = False,
    timeout: Annotated[
        float, typer.Option(min=0.001, metavar="SECONDS", help="How long the answer may take.")
    ] = 5,
    tls: Annotated[bool, _flag("--tls", "Use TLS, trusting the system's authorities.")] = False,
    ca: Annotated[Path | None, _file("Use TLS, trusting this authority.")] = None,
    cert: Cert = None,
    key: Key = None,
    no_tls: NoTls = False,
) -> None:
    """Show a server's signatures and live metrics. Exits with 0 only if it can take calls."""
    ssl = Tls(cert, key, ca, off=no_tls).for_client(tls)
    from aiotensor._commands import inspection

    inspection.run(address, ssl, timeout, json)


@app.command()
def doctor(json: Json = False) -> None:
    """Try the device backend and every path on this machine, and say why any doesn't work."""
    from aiotensor._commands import checkup

    raise typer.Exit(0 if checkup.run(json) else 1)


def main(arguments: list[str] | None = None) -> NoReturn:
    """Exits with 2 for a bad command line, and 1 for any other failure."""
    try:
        status = typer.main.get_command(app).main(arguments, "aiotensor", standalone_mode=False)
    except typer.TyperException as error:
        status, message = error.exit_code, error.format_message()
    except Exception as error:
        status, message = 1, str(error) or type(error).__name__
    else:
        sys.exit(status)
    if message:
        print(f"aiotensor: {one_line(message)}", file=sys.stderr)
    sys.exit(status)

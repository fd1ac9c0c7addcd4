"""`aiotensor serve`: find the user's service by its name, and serve it until SIGTERM.

Whoever starts a server acts on what it prints and how it exits. So the line "Serving ..." comes
only once calls and SIGTERM are both handled, and a device fault ends in a failing exit status.
SIGTERM is `Server.serve_forever`'s. SIGHUP reloads, and never ends the server.
"""

import asyncio
import difflib
import importlib
import inspect
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import aiotensor as at
from aiotensor._codec import format_error
from aiotensor._commands import logs
from aiotensor._commands.tls import Setting
from aiotensor._pool.worker import devices_work
from aiotensor._state import refuse_mode_decorated_async
from aiotensor._telemetry import timings

if TYPE_CHECKING:
    from aiotensor._commands.monitor import Monitor

_log = logging.getLogger("aiotensor")


@dataclass(frozen=True)
class Arguments:
    """What the command line said; `cli.serve` describes each."""

    service: str
    address: str | None
    workers: int
    init: str | None
    devices: str | None
    allow: list[str]
    drain: float
    ssl: Setting
    stuck_timeout: float | None = None
    metrics: tuple[str, int] | None = None
    log_level: str | None = None


def run(args: Arguments, debug: bool) -> None:
    if debug:
        os.environ["AIOTENSOR_DEBUG"] = "1"  # The workers inherit it.
    sys.path.insert(0, os.getcwd())
    try:
        with ExitStack() as stack:
            # Nothing has been loaded yet, so there is nothing to reload.
            previous = signal.signal(signal.SIGHUP, lambda *_: None)
            stack.callback(signal.signal, signal.SIGHUP, previous or signal.SIG_DFL)
            stack.enter_context(logs.to_stderr(args.log_level))
            # Loading a model may take minutes, so a bad address or a missing secret is found first.
            at.run(_try_address(args))
            monitor = None
            if args.metrics is not None:
                from aiotensor._commands.monitor import Monitor

                monitor = stack.enter_context(Monitor().listening(*args.metrics))
            service = _find_service(args.service)

            def find_option(spec: str, what: str, fits: Callable[[Any], bool]) -> Any:
                """`[MODULE:]NAME`, by default in the service's module."""
                where, _, name = spec.rpartition(":")
                return _find(where or _split(args.service)[0], name, what, fits)

            init = find_option(args.init, "a function", callable) if args.init else None
            allow = [find_option(spec, "a class", inspect.isclass) for spec in args.allow]
            if args.log_level is not None:  # It outranks a level that the module has set.
                logging.getLogger().setLevel(args.log_level)
            at.run(_serve(args, service, init, allow, monitor))
    except Exception:
        if debug:
            traceback.print_exc()
        raise


def _split(spec: str) -> tuple[str, str]:
    """`MODULE[:NAME]`."""
    module, colon, name = spec.rpartition(":")
    return (module, name) if colon else (name, "service")


def _find_service(spec: str) -> Any:
    return _find(*_split(spec), "an aiotensor.Service", lambda x: isinstance(x, at.Service))


async def _try_address(args: Arguments) -> None:
    try:
        server = await at.serve(at.Service(), args.address, ssl=args.ssl)
    except OSError as error:
        reason = error.strerror or str(error)
        prefix = "" if "can't listen" in reason else f"can't listen on {args.address}: "
        raise OSError(prefix + reason) from error
    await server.aclose()


def _find(source: str, name: str, what: str, fits: Callable[[Any], bool]) -> Any:
    """`name` in a module, which is given by its name or its file."""
    if source.endswith(".py") or os.sep in source:
        path = Path(source).resolve().with_suffix(".py")
        if not path.is_file():
            raise LookupError(f"there is no file {source}")
        sys.path.insert(0, str(path.parent))
        source = path.stem
    if not source or source.startswith("."):
        raise ValueError(f"{source!r} is not a module's name: write MODULE:{name or 'NAME'}")
    with _users_code(f"importing {source}"):
        try:
            module = importlib.import_module(source)
        except ModuleNotFoundError as error:
            if not f"{source}.".startswith(f"{error.name}."):
                raise
            module = None
    if module is None:
        raise LookupError(f"there is no module {source!r} in {os.getcwd()} or on Python's path")
    try:
        found = reduce(getattr, name.split("."), module)
    except AttributeError:
        fitting = [key for key, value in vars(module).items() if fits(value)]
        close = difflib.get_close_matches(name, fitting, n=1, cutoff=0)
        advice = f": did you mean {close[0]!r}?" if close else ""
        raise LookupError(f"{module.__file__ or source} has no {name!r}{advice}") from None
    if not fits(found):
        raise TypeError(f"{source}:{name} must be {what}, but its type is {type(found).__name__}")
    return found


@contextmanager
def _users_code(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RuntimeError(
            f"{doing} raised {type(error).__name__}: {error} (--debug shows the traceback)"
        ) from error


async def _serve(
    args: Arguments,
    service: at.Service,
    init: Any,
    allow: list[type],
    monitor: "Monitor | None" = None,
) -> None:
    limits = at.Limits(close_timeout=args.drain)
    if args.stuck_timeout is not None:
        limits = replace(limits, stuck_timeout=args.stuck_timeout)
    serve = partial(at.serve, address=args.address, ssl=args.ssl, allow=allow, limits=limits)
    if init is not None:
        refuse_mode_decorated_async(init)
    loop, hung_up, pool = asyncio.get_running_loop(), asyncio.Event(), None
    async with AsyncExitStack() as stack:
        loop.add_signal_handler(signal.SIGHUP, hung_up.set)
        stack.callback(loop.remove_signal_handler, signal.SIGHUP)
        if args.workers:
            names = [name.strip() for name in (args.devices or "").split(",") if name.strip()]
            devices = [int(name) if name.isdecimal() else name for name in names]
            init = partial(_start_worker, init, monitor is not None)
            spawning = at.spawn(
                args.workers, service, devices=devices or None, init=init, limits=limits
            )
            with _users_code("starting a worker"):
                pool = await stack.enter_async_context(spawning)
            server = await serve(pool)
        else:
            if init is not None:
                with _users_code(str(args.init)):
                    if inspect.isawaitable(result := init()):
                        await result
            server = await serve(service)
            server.healthy = devices_work
        stack.callback(asyncio.create_task(_reload_on(hung_up, args, pool, monitor)).cancel)
        lines = f"Serving {args.service} at {server.address}"
        if monitor is not None:
            monitor.serving(server, service, pool)
            lines += f"\nMetrics at {monitor.url}/metrics"
        # Whoever reads this may send SIGTERM at once, so it follows the handler's setting.
        loop.call_soon(partial(print, lines, flush=True))
        await server.serve_forever()
    if not devices_work():
        raise at.DeviceError("a device has faulted: restart, or use --workers, which are replaced")


def _start_worker(init: Callable[[], object] | None, timed: bool) -> object:
    """What each worker runs as its `init`."""
    timings.on, timings.on_failure = timed, logs.FailureLog()
    return None if init is None else init()


async def _reload_on(
    hung_up: asyncio.Event, args: Arguments, pool: at.Pool | None, monitor: "Monitor | None"
) -> None:
    """Signals that come during a reload make one more, since the files may have changed again."""
    while await hung_up.wait():
        hung_up.clear()
        outcome = "failed"
        if pool is None:
            # A second `init` would change the model under the calls that are using it.
            _log.error("SIGHUP reloads workers, and there are none: restart with --workers 1")
        else:
            _log.info("reloading %s", args.service)
            try:
                await pool._reload(init=None, load=partial(_find_service, args.service))
            except Exception as error:
                _log.error("the reload failed, and old workers serve on\n%s", format_error(error))
            else:
                outcome = "ok"
                _log.info("reloaded %s", args.service)
        if monitor is not None:
            monitor.reloads[outcome] += 1

"""`aiotensor serve`: find the user's service by its name, and serve it until SIGTERM.

Whoever starts a server acts on what it prints and how it exits. So the line "Serving ..." comes
only once calls and SIGTERM are both handled, and a device fault ends in a failing exit status.
Signals are `Server.serve_forever`'s: this module sets no handler.
"""

import asyncio
import difflib
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

import aiotensor as at
from aiotensor._commands.tls import Setting
from aiotensor._pool.worker import devices_work
from aiotensor._state import refuse_mode_decorated_async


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


def run(args: Arguments, debug: bool) -> None:
    if debug:
        os.environ["AIOTENSOR_DEBUG"] = "1"  # The workers inherit it.
    sys.path.insert(0, os.getcwd())
    try:
        # Loading a model may take minutes, so a bad address or a missing secret is found first.
        at.run(_try_address(args))
        module, colon, name = args.service.rpartition(":")
        module, name = (module, name) if colon else (name, "service")
        service = _find(module, name, "an aiotensor.Service", lambda x: isinstance(x, at.Service))

        def find_option(spec: str, what: str, fits: Callable[[Any], bool]) -> Any:
            """`[MODULE:]NAME`, by default in the service's module."""
            where, _, name = spec.rpartition(":")
            return _find(where or module, name, what, fits)

        init = find_option(args.init, "a function", callable) if args.init else None
        allow = [find_option(spec, "a class", inspect.isclass) for spec in args.allow]
        at.run(_serve(args, service, init, allow))
    except Exception:
        if debug:
            traceback.print_exc()
        raise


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


async def _serve(args: Arguments, service: at.Service, init: Any, allow: list[type]) -> None:
    limits = at.Limits(close_timeout=args.drain)
    serve = partial(at.serve, address=args.address, ssl=args.ssl, allow=allow, limits=limits)
    async with AsyncExitStack() as stack:
        if args.workers:
            names = [name.strip() for name in (args.devices or "").split(",") if name.strip()]
            devices = [int(name) if name.isdecimal() else name for name in names]
            spawning = at.spawn(
                args.workers, service, devices=devices or None, init=init, limits=limits
            )
            with _users_code("starting a worker"):
                pool = await stack.enter_async_context(spawning)
            server = await serve(pool)
        else:
            if init is not None:
                refuse_mode_decorated_async(init)
                with _users_code(str(args.init)):
                    if inspect.isawaitable(result := init()):
                        await result
            server = await serve(service)
            server.healthy = devices_work
        # Whoever reads this line may send SIGTERM at once, so it follows the handler's setting.
        line = f"Serving {args.service} at {server.address}"
        asyncio.get_running_loop().call_soon(partial(print, line, flush=True))
        await server.serve_forever()
    if not devices_work():
        raise at.DeviceError("a device has faulted: restart, or use --workers, which are replaced")

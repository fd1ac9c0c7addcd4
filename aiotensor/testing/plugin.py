"""The pytest plugin. pytest loads it for every suite, so torch waits until a fixture needs it."""

from __future__ import annotations

import asyncio
import sys
import warnings
from collections import Counter
from collections.abc import AsyncIterator, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

import aiotensor
from aiotensor import testing

if TYPE_CHECKING:
    from aiotensor.testing import Servers, SimulatedDevices

_FAILED = pytest.StashKey[bool]()
_SCOPES = ("function", "class", "module", "package", "session")
_UNWIND_TURNS = 10
"""A choice: what a test cancelled last needs a turn of the loop for each task that it awaits."""


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")
    config.addinivalue_line("markers", "at_allow_leaks: aiotensor does not check what is left")


def pytest_runtest_setup(item: pytest.Item) -> None:
    # A suite that does without torch may have a `gpu` marker of its own.
    torch = sys.modules.get("torch")
    if torch and item.get_closest_marker("gpu") and not torch.accelerator.is_available():
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, Any]:
    report = yield
    item.stash[_FAILED] = item.stash.get(_FAILED, False) or not report.passed
    return report


async def _checked_runtime(request: pytest.FixtureRequest) -> AsyncIterator[Servers]:
    from aiotensor.testing._leaks import Leaks, LeakWarning

    servers = testing.Servers()
    async with aiotensor.runtime():
        with pytest.MonkeyPatch.context() as patches:
            leaks = Leaks(patches)
            yield servers
        for _ in range(_UNWIND_TURNS):
            await asyncio.sleep(0)
        found = leaks.unsettled()
        await servers.aclose()
        found += await leaks.close_unclosed()
    if request.node.stash.get(_FAILED, False) or request.node.get_closest_marker("at_allow_leaks"):
        return
    if sizes := leaks.buffers():
        message = f"received tensors still hold {len(sizes)} buffers, of {sum(sizes):,} bytes"
        warnings.warn(LeakWarning(message), stacklevel=1)
    if found:
        lines = (f"{line} ({n} times)" if n > 1 else line for line, n in Counter(found).items())
        pytest.fail("the test leaked:\n  " + "\n  ".join(lines), pytrace=False)


_at_anyio = pytest.fixture(name="_at_anyio")(_checked_runtime)


def _asyncio_fixtures() -> object:
    """pytest-asyncio has a loop for each scope, and a fixture must name the test's."""
    import pytest_asyncio

    def fixture_for(scope: Any) -> Any:
        async def checked(self: object, request: pytest.FixtureRequest) -> AsyncIterator[Servers]:
            async for servers in _checked_runtime(request):
                yield servers

        return pytest_asyncio.fixture(checked, loop_scope=scope, name=f"_at_{scope}")

    return type("AsyncioFixtures", (), {scope: fixture_for(scope) for scope in _SCOPES})()


@pytest.fixture
def at_serve(request: pytest.FixtureRequest) -> Servers:
    """`peer = await at_serve(service)` serves a service until the test ends. See `at_runtime`."""
    if marker := request.node.get_closest_marker("asyncio"):
        # Not at start-up, where an old pytest-asyncio would fail suites that never use these.
        if not request.config.pluginmanager.has_plugin("aiotensor-asyncio"):
            request.config.pluginmanager.register(_asyncio_fixtures(), "aiotensor-asyncio")
        default = request.config.getini("asyncio_default_test_loop_scope")
        runner = marker.kwargs.get("loop_scope") or default
    elif "anyio_backend" in request.fixturenames:
        runner = "anyio"
    else:
        pytest.fail(
            "aiotensor's fixtures need an async test: write `async def`, and mark it with "
            "@pytest.mark.asyncio or @pytest.mark.anyio",
            pytrace=False,
        )
    servers: Servers = request.getfixturevalue(f"_at_{runner}")
    return servers


@pytest.fixture
def at_runtime(at_serve: Servers) -> None:
    """Makes torch's state task-local, and fails a test that leaks a future or a connection."""


@pytest.fixture
def sim_devices() -> Iterator[SimulatedDevices]:
    """Two simulated devices, whose work stays pending until `advance`. A missing wait fails."""
    with testing.SimulatedDevices() as sim:
        yield sim

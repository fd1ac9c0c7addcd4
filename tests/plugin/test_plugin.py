"""The plugin as a user meets it: in a pytest process of its own, with default settings."""

import os
from pathlib import Path

import pytest

import aiotensor

ROOT = Path(aiotensor.__file__).parents[1]
EXAMPLE = (Path(__file__).parents[2] / "examples" / "test_service.py").read_text()

MISTAKES = """
import asyncio, pytest, torch, aiotensor as at

pytestmark = pytest.mark.RUNNER
kept = []
service = at.Service()

@service.expose
def echo(x):
    return x

@pytest.fixture
def anyio_backend():
    return "asyncio"

async def test_state_is_task_local(at_runtime):
    async def neighbour():
        with torch.no_grad():
            await asyncio.sleep(0.01)
    task = asyncio.create_task(neighbour())
    await asyncio.sleep(0)
    assert torch.is_grad_enabled()
    await task

async def test_future(at_runtime):
    kept.append(at.Future())  # line 26

async def test_connection(at_serve):
    server = at_serve.server(await at_serve(service))
    await at.connect(server.address)  # line 30

async def test_buffer(at_serve):
    kept.append(await at.rpc_call(await at_serve(service), echo, torch.ones(100_000)))

async def test_wait(sim_devices):
    x = sim_devices.tensor([1.0])  # line 36
    with sim_devices.use(sim_devices.stream()):
        x.item()  # line 38

@pytest.mark.at_allow_leaks
async def test_allowed(at_runtime):
    kept.append(at.Future())

async def test_killed(at_serve):
    peer = await at_serve(service, "tcp://127.0.0.1:0", secret="s")
    await at_serve.kill(peer)
    with pytest.raises(at.PeerLost):
        await at.rpc_call(peer, echo, 1)

async def test_a_pool_that_is_closed(at_serve):
    async with at.spawn(1, service) as pool:
        assert await at.rpc_call(await at_serve(pool), "echo", 1) == 1
"""


@pytest.fixture
def run(pytester, monkeypatch):
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    return lambda: pytester.runpytest_subprocess("-p", "aiotensor.testing.plugin", "-m", "not gpu")


@pytest.mark.parametrize("runner", ["asyncio", "anyio"])
def test_the_example_passes_and_each_mistake_is_named(pytester, run, runner):
    backend = '\n@pytest.fixture\ndef anyio_backend():\n    return "asyncio"\n'
    example = EXAMPLE.replace("= pytest.mark.asyncio", f"= pytest.mark.{runner}") + backend
    pytester.makepyfile(test_example=example)
    (pytester.path / "test_mistakes.py").write_text(MISTAKES.replace("RUNNER", runner))
    result = run()
    result.assert_outcomes(passed=12, errors=3, warnings=1)
    result.stdout.fnmatch_lines(
        [
            "*a future made at *test_mistakes.py:26 is still pending*",
            "*<Peer *>, made at *test_mistakes.py:30, is still open*",
            "*read at *test_mistakes.py:38 * not ordered after the write at *test_mistakes.py:36*",
            "*LeakWarning: received tensors still hold 1 buffers, of 400,000 bytes",
        ]
    )


def test_loop_scopes_and_a_test_that_is_not_async(pytester, run):
    pytester.makepyfile("""
        import pytest, aiotensor as at

        @pytest.mark.asyncio(loop_scope="module")
        async def test_module_loop(at_serve):
            await (await at_serve(at.Service())).ping()

        def test_sync(at_runtime):
            pass
    """)
    result = run()
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*fixtures need an async test*"])


def test_an_unrelated_suite_never_imports_torch(pytester, run):
    pytester.makepyfile("""
        import sys

        def test_light():
            assert "aiotensor.testing.plugin" in sys.modules
            assert "torch" not in sys.modules
    """)
    run().assert_outcomes(passed=1)

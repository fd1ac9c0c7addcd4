"""Entering and leaving a runtime, under each thing that runs loops."""

import asyncio
import contextlib
import gc
import logging
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import pytest_asyncio
import torch
import uvloop

import aiotensor as at
from aiotensor._state import capture
from tests.state.support import (
    CONTEXTS,
    HOSTS,
    assert_tasks_are_isolated,
    hold,
    in_runtime,
    observe,
    observe_in,
    pause,
)

loops = pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])


def test_run_uses_uvloop_and_restores_the_thread():
    async def main():
        torch.set_grad_enabled(False)
        torch.set_default_device("meta")
        await pause()
        return asyncio.get_running_loop()

    before, loop = observe(), at.run(main())
    assert isinstance(loop, uvloop.Loop)
    assert loop.is_closed()
    assert observe() == before


def test_run_ends_leftover_tasks_in_their_own_state():
    seen = []

    async def leftover():
        with torch.inference_mode():
            try:
                await asyncio.Event().wait()
            finally:
                seen.append(observe())

    async def main():
        seen.append(asyncio.create_task(leftover()))
        await pause()
        raise KeyError

    with pytest.raises(KeyError):
        at.run(main())
    assert seen[1:] == [observe_in(torch.inference_mode)]


def test_the_state_at_entry_is_the_loops_own(run):
    async def main():
        await assert_tasks_are_isolated()
        return await hold(torch.enable_grad, 1)

    inside = observe()
    with torch.no_grad():
        assert run(main()) == ([inside], observe())


def test_misuse_is_named():
    with pytest.raises(TypeError, match=r"run\(main\(\)\)"):
        at.run(pause)
    with pytest.raises(RuntimeError, match="asyncio task"):
        in_runtime(None).send(None)
    trio = pytest.importorskip("trio")
    with pytest.raises(RuntimeError, match="trio is not supported"):
        trio.run(in_runtime, None)

    async def nested():
        at.run(pause())

    with pytest.raises(RuntimeError, match=r"async with aiotensor.runtime\(\)"):
        asyncio.run(nested())


@loops
def test_runtimes_nest_and_the_last_exit_leaves_the_loop_as_it_was(new_loop):
    def traces():
        loop = asyncio.get_running_loop()
        hooks = loop.call_soon, loop.get_task_factory(), sys.get_asyncgen_hooks()
        return set(vars(loop)), hooks, list(gc.callbacks), observe()

    async def main():
        before = traces()
        for _ in range(2):
            async with at.runtime():
                with torch.no_grad():
                    async with at.runtime():
                        await assert_tasks_are_isolated()
                    assert not observe()["grad"]
                await assert_tasks_are_isolated()
            assert traces() == before
        await pause()
        assert traces() == before

    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(main())


@loops
def test_a_context_may_outlast_the_runtime(new_loop):
    async def main():
        with contextlib.ExitStack() as stack:
            async with at.runtime():
                stack.enter_context(torch.inference_mode())
                await pause()
            await pause()
            assert observe() == inside
        await pause()
        assert observe() == outside

    outside, inside = observe(), observe_in(torch.inference_mode)
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(main())


@loops
@pytest.mark.parametrize("finishes", [True, False])
def test_a_task_inside_a_context_stays_covered_after_the_last_exit(new_loop, finishes):
    async def main():
        loop = asyncio.get_running_loop()
        async with at.runtime():
            task = asyncio.create_task(hold(CONTEXTS["bfloat16"], 4 if finishes else 1000))
            await pause()
        await pause()
        assert observe() == outside
        if finishes:
            assert await task == ([inside] * 4, outside)
            assert "call_soon" not in vars(loop)

    outside, inside = observe(), observe_in(CONTEXTS["bfloat16"])
    before = capture().modes, list(gc.callbacks)
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(main())
    assert (capture().modes, gc.callbacks) == before


@loops
def test_tasks_from_before_the_runtime_are_covered(new_loop):
    async def earlier(go):
        await go.wait()
        return await hold(torch.no_grad)

    async def main():
        go = asyncio.Event()
        task = asyncio.create_task(earlier(go))
        await pause()
        async with at.runtime():
            go.set()
            assert await hold(contextlib.nullcontext) == ([outside] * 3, outside)
            assert await task == ([inside] * 3, outside)

    outside, inside = observe(), observe_in(torch.no_grad)
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(main())


@loops
def test_a_loop_may_stop_and_resume_in_another_state_or_thread(new_loop):
    loop, runtime = new_loop(), at.runtime()
    with contextlib.closing(loop):
        with ThreadPoolExecutor() as thread:
            thread.submit(loop.run_until_complete, runtime.__aenter__()).result()
        loop.run_until_complete(assert_tasks_are_isolated())
        with torch.device("meta"):
            expected = observe()
            assert loop.run_until_complete(hold(contextlib.nullcontext, 1))[0] == [expected]
        loop.run_until_complete(assert_tasks_are_isolated())
        loop.run_until_complete(runtime.__aexit__(None, None, None))


def test_loops_in_several_threads_are_independent():
    barrier = threading.Barrier(len(HOSTS))

    async def task(grad, steps):
        with torch.set_grad_enabled(grad):
            for _ in range(steps):
                await pause()
                time.sleep(0)
                assert torch.is_grad_enabled() == grad

    async def main(steps):
        barrier.wait(30)
        await asyncio.gather(task(True, steps), task(False, steps))
        with torch.no_grad():
            await asyncio.gather(task(True, steps), task(False, steps))

    with ThreadPoolExecutor(len(HOSTS)) as threads:
        runs = [threads.submit(run, main(20 * 3**i)) for i, run in enumerate(HOSTS.values())]
    for each in runs:
        each.result()


@loops
def test_debug_mode_still_names_a_slow_task(new_loop, caplog):
    async def slow():
        asyncio.get_running_loop().slow_callback_duration = 0.001
        await pause()
        time.sleep(0.005)

    async def main():
        await asyncio.create_task(slow(), name="the culprit")
        await assert_tasks_are_isolated()

    with caplog.at_level(logging.WARNING), asyncio.Runner(debug=True, loop_factory=new_loop) as r:
        r.run(in_runtime(main()))
    assert "the culprit" in caplog.text


@loops
def test_uvicorn_with_the_runtime_in_its_lifespan(new_loop):
    uvicorn, fastapi = pytest.importorskip("uvicorn"), pytest.importorskip("fastapi")
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with at.runtime():
            with torch.device("meta"), torch.no_grad():
                yield {"all_inside": asyncio.Barrier(4)}

    async def endpoint(request):
        seen = [torch.is_grad_enabled(), torch.empty(0).device.type]
        with torch.inference_mode(request.path_params["n"] % 2 == 1):
            await request.state.all_inside.wait()
            return JSONResponse([*seen, torch.is_inference_mode_enabled()])

    async def ask(port):
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=30) as client:
            urls = [f"http://127.0.0.1:{port}/{n}" for n in range(4)]
            return [reply.json() for reply in await asyncio.gather(*map(client.get, urls))]

    def serve(listener):
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(server.serve([listener]))

    app = fastapi.FastAPI(routes=[Route("/{n:int}", endpoint)], lifespan=lifespan)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as thread:
        serving = thread.submit(serve, listener)
        try:
            replies = asyncio.run(ask(listener.getsockname()[1]))
        finally:
            server.should_exit = True
        serving.result()
    assert replies == [[True, "meta", n % 2 == 1] for n in range(4)]


@pytest_asyncio.fixture
async def entered():
    async with at.runtime():
        yield asyncio.current_task()


async def test_pytest_asyncio_with_the_runtime_in_a_fixture(entered):
    assert asyncio.current_task() is not entered
    await assert_tasks_are_isolated()


ANYIO_TESTS = """
import anyio, pytest, torch
import aiotensor as at
from tests.state.support import assert_tasks_are_isolated, observe

@pytest.fixture(params=[False, True])
def anyio_backend(request):
    return "asyncio", {"use_uvloop": request.param}

@pytest.fixture
async def entered():
    async with at.runtime():
        yield

@pytest.mark.anyio
async def test_groups_and_scopes(entered):
    await assert_tasks_are_isolated()
    seen = []

    async def child():
        seen.append(observe())
        with torch.inference_mode():
            await anyio.sleep_forever()

    before = observe()
    async with anyio.create_task_group() as group:
        with torch.no_grad():
            inside = observe()
            group.start_soon(child)
            await anyio.wait_all_tasks_blocked()
            assert seen == [inside] == [observe()]
        group.cancel_scope.cancel()
    assert observe() == before
"""


def test_anyios_plugin(tmp_path):
    """In a pytest of its own: here, pytest-asyncio would claim the tests."""
    path = tmp_path / "test_anyio.py"
    path.write_text(ANYIO_TESTS)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:asyncio",
        "--rootdir",
        tmp_path,
        path,
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout + done.stderr

"""What each task and callback sees inside a runtime."""

import asyncio
import contextlib
import contextvars
import gc
import signal
import socket
import sys
import threading
import weakref

import pytest
import torch

import aiotensor as at
from aiotensor import _device
from aiotensor.testing import SimulatedDevices
from tests.state.support import (
    CONTEXTS,
    INPUT,
    FunctionSpy,
    assert_tasks_are_isolated,
    hold,
    look,
    needs_eager,
    observe,
    observe_in,
    pause,
)


def test_without_a_runtime_modes_leak():
    with pytest.raises(AssertionError):
        asyncio.run(assert_tasks_are_isolated())


@pytest.mark.parametrize("name", CONTEXTS)
def test_a_context_is_local_to_its_task_and_exits_may_be_out_of_order(run, name):
    context = CONTEXTS[name]
    outside, inside = observe(), observe_in(context)
    assert inside != outside

    async def main():
        return await asyncio.gather(
            hold(context, 2), hold(context, 4), hold(contextlib.nullcontext, 6)
        )

    expected = [([inside] * 2, outside), ([inside] * 4, outside), ([outside] * 6, outside)]
    assert run(main()) == expected


@pytest.mark.parametrize("kind", ["function", "dispatch", "hooks"])
def test_one_mode_replaced_by_another_within_a_step(run, kind):
    contexts = [CONTEXTS[f"{kind} a"], CONTEXTS[f"{kind} b"]]

    async def main():
        return [(await hold(context))[0][-1] for context in contexts]

    assert run(main()) == [observe_in(context) for context in contexts]


def test_bare_setters_are_local_too(run):
    async def setter():
        torch.set_grad_enabled(False)
        torch.set_autocast_enabled("cpu", True)
        torch.set_autocast_dtype("cpu", torch.float16)
        torch.set_default_device("meta")
        mine = observe()
        await pause(3)
        assert observe() == mine
        torch.set_default_device("cpu")
        await pause()
        assert observe()["device"] == ("cpu", "cpu")

    async def main():
        before, task = observe(), asyncio.create_task(setter())
        await pause(2)
        assert observe() == before
        await task

    run(main())


@pytest.mark.parametrize("spawn", [asyncio.create_task, asyncio.ensure_future, asyncio.Task])
def test_a_child_starts_from_a_copy_of_its_creator(run, spawn):
    async def child():
        return observe(), torch.is_autocast_cache_enabled()

    async def main():
        with torch.no_grad(), torch.autocast("cpu"), FunctionSpy("a"):
            expected, task = observe(), spawn(child())
            assert torch.is_autocast_cache_enabled()
        assert await task == (expected, False)

    run(main())


def test_a_worker_thread_has_the_callers_state(run):
    async def main():
        with torch.no_grad(), torch.autocast("cpu"):
            assert await at.to_thread(observe) == observe()
        assert await at.to_thread(observe) == observe()

    run(main())


@needs_eager
@pytest.mark.parametrize("direct", [False, True])
def test_eager_tasks(run, direct):
    async def child(started):
        started.append(observe())
        with FunctionSpy("a"):
            inside = observe()
            await asyncio.sleep(0.001)
            assert observe() == inside
        assert observe() == started[0]

    async def finishes_at_once():
        torch.set_grad_enabled(True)

    async def main():
        loop, started = asyncio.get_running_loop(), []
        with torch.no_grad():
            mine = observe()
            if direct:
                task = asyncio.Task(child(started), loop=loop, eager_start=True)
            else:
                loop.set_task_factory(lambda *a, eager_start=None, **k: eager(*a, **k))
                assert asyncio.create_task(finishes_at_once()).done()
                task = asyncio.create_task(child(started))
            assert started == [mine]
            assert observe() == mine
        await task

    eager = asyncio.eager_task_factory
    run(main())


@pytest.mark.skipif(sys.version_info < (3, 14), reason="create_task takes eager_start from 3.14")
def test_create_task_with_eager_start(run):
    async def main():
        with torch.no_grad():
            mine = observe()
            assert asyncio.create_task(look(), eager_start=True).result() == mine
            inside = observe_in(torch.inference_mode)
            task = asyncio.create_task(hold(torch.inference_mode), eager_start=True)
            assert observe() == mine
        assert await task == ([inside] * 3, mine)

    run(main())


@needs_eager
@pytest.mark.parametrize("debug", [False, True])
def test_an_eager_task_is_a_task_like_any_other(debug):
    variable = contextvars.ContextVar("variable", default="creator")

    async def child():
        variable.set("child")
        assert asyncio.current_task() in asyncio.all_tasks()
        return asyncio.current_task()

    async def main():
        loop, me = asyncio.get_running_loop(), asyncio.current_task()
        task = asyncio.Task(child(), loop=loop, eager_start=True)
        assert task.result() is task
        assert (asyncio.current_task(), asyncio.all_tasks()) == (me, {me})
        assert variable.get() == "creator"
        assert loop.is_running()
        lazy = asyncio.Task(child(), loop=loop)
        assert not lazy.done()
        await lazy

    at.run(main(), debug=debug)


def test_a_task_written_in_python_starts_from_its_creator(run, monkeypatch):
    monkeypatch.setattr(asyncio, "Task", asyncio.tasks._PyTask)  # As nest_asyncio does.

    async def main():
        with torch.no_grad():
            mine, inside = observe(), observe_in(torch.inference_mode)
            task = asyncio.Task(hold(torch.inference_mode))
        assert await task == ([inside] * 3, mine)

    if sys.version_info >= (3, 14):
        pytest.skip("such tasks are not `current_task` from 3.14")
    run(main())


def test_cached_weights_do_not_cross_between_dtypes_or_go_stale(run):
    weight = torch.ones(2, 2, requires_grad=True)

    async def multiply(dtype):
        with torch.autocast("cpu", dtype):
            for _ in range(3):
                assert torch.mm(INPUT, weight).dtype == dtype
                await pause()

    async def train():
        for step in range(1, 5):
            with torch.autocast("cpu"):
                assert torch.mm(INPUT, weight)[0, 0] == 2 * step
            with torch.no_grad():
                weight.add_(1)
            await pause()

    async def main():
        bystander = hold(CONTEXTS["float16 off"], 5)
        await asyncio.gather(bystander, multiply(torch.float16), multiply(torch.bfloat16), train())

    run(main())


def test_plain_callbacks_see_the_loops_own_state(run):
    expected = observe()

    async def main():
        loop, seen = asyncio.get_running_loop(), asyncio.Queue()

        def note():
            seen.put_nowait(observe())

        def note_and_meddle():
            note()
            torch.set_grad_enabled(False)

        class Protocol(asyncio.Protocol):
            def data_received(self, data):
                note()
                self.task = loop.create_task(look())
                self.task.add_done_callback(lambda task: seen.put_nowait(task.result()))

        ours, theirs = socket.socketpair()
        with ours, torch.inference_mode(), torch.autocast("cpu"):
            loop.call_soon(callback=note_and_meddle)
            loop.call_soon_threadsafe(note_and_meddle)
            loop.call_later(delay=0.001, callback=note_and_meddle)
            loop.call_at(loop.time() + 0.001, note_and_meddle)
            loop.add_reader(ours, lambda: (ours.recv(1), note_and_meddle()))
            theirs.send(b"x")
            found = [await seen.get() for _ in range(5)]
            loop.remove_reader(ours)
            transport, _ = await loop.connect_accepted_socket(Protocol, theirs)
            ours.send(b"x")
            found += [await seen.get() for _ in range(2)]
            transport.close()
        return found

    assert run(main()) == [expected] * 7


def test_a_bare_setter_in_a_protocol_method_or_signal_handler_reaches_no_task(run):
    async def main():
        loop, called, before = asyncio.get_running_loop(), asyncio.Queue(), observe()

        def meddle(*args):
            torch.set_grad_enabled(False)
            torch.set_autocast_enabled("cpu", True)
            called.put_nowait(None)

        class Protocol(asyncio.Protocol):
            connection_made = data_received = connection_lost = meddle

        async def unharmed():
            await called.get()
            assert observe() == before

        ours, theirs = socket.socketpair()
        with ours:
            transport, _ = await loop.connect_accepted_socket(Protocol, theirs)
            await unharmed()
            ours.send(b"x")
            await unharmed()
            transport.close()
            await unharmed()
        if threading.current_thread() is threading.main_thread():
            loop.add_signal_handler(signal.SIGUSR1, meddle)
            signal.raise_signal(signal.SIGUSR1)
            await unharmed()
            loop.remove_signal_handler(signal.SIGUSR1)

    run(main())


async def seen_by_a_callback():
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    loop.call_soon(lambda: future.set_result(observe()))
    return await future


def test_the_loop_follows_the_entering_tasks_devices_and_nothing_else(run):
    async def main():
        before, stream = observe(), sim.stream(1)
        earlier = asyncio.create_task(hold(contextlib.nullcontext, 4))
        with sim.use(stream), torch.no_grad(), torch.device("meta"):
            moved = {"device": ("meta", "meta"), "placement": (1, before["placement"][1])}
            assert await seen_by_a_callback() == before | moved
        assert await seen_by_a_callback() == before
        assert await earlier == ([before] * 4, before)

    with SimulatedDevices() as sim:
        run(main())


def test_streams_are_local_on_a_backend_installed_inside_the_runtime(run):
    async def on(sim, stream):
        with sim.use(stream):
            for _ in range(3):
                await pause()
                assert sim.current_device() == stream.key[1]
                assert sim.current_stream(stream.key[1]) == stream.key

    async def main():
        before = _device.backend.placement()
        for _ in range(2):
            bystander = asyncio.create_task(hold(torch.no_grad, 12))
            await pause()
            with SimulatedDevices() as sim:
                default = sim.placement()
                await asyncio.gather(*(on(sim, sim.stream(i % 2)) for i in range(3)))
                assert sim.placement() == default
            assert not any(seen["grad"] for seen in (await bystander)[0])
            assert _device.backend.placement() == before

    run(main())


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", [*list(CONTEXTS)[:3], "function a", "hooks a", "no-op"])
def test_collecting_an_abandoned_task_leaves_the_running_one_alone(run, name):
    async def abandoned():
        with CONTEXTS.get(name, torch.enable_grad)():
            await asyncio.Event().wait()

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: None)
        task = weakref.ref(asyncio.create_task(abandoned()))
        await pause(2)
        with CONTEXTS["hooks b"](), FunctionSpy("b"), CONTEXTS["float16"](), torch.no_grad():
            before = observe()
            gc.collect(1)
            assert task() is None
            assert observe() == before

    gc.collect(1)
    gc.disable()
    try:
        run(main())
    finally:
        gc.enable()


def test_a_finished_task_keeps_no_mode_alive(run):
    async def main():
        with FunctionSpy("a") as mode:
            task = asyncio.create_task(pause(2))
        await task
        mode = weakref.ref(mode)
        await pause()
        assert mode() is None

    run(main())


@pytest.mark.parametrize("name", ["inference", "float16", "function a"])
@pytest.mark.parametrize("consumer_ends", [False, True])
def test_a_generator_that_the_loop_finalises_closes_its_contexts(run, name, consumer_ends):
    async def generator(closed):
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: closed.set_result(same))
            stack.enter_context(CONTEXTS[name]())
            inside = observe()
            try:
                yield
            finally:
                await pause()
                same = observe() == inside

    async def consumer(closed):
        before = observe()
        async for _ in generator(closed):
            break
        if not consumer_ends:
            await closed
            assert observe() == before

    async def main():
        before, closed = observe(), asyncio.get_running_loop().create_future()
        task = asyncio.create_task(consumer(closed))
        assert await asyncio.wait_for(closed, 10)
        assert observe() == before
        await task

    run(main())


def test_a_failure_to_restore_a_stream_is_reported_and_hangs_nothing(monkeypatch):
    async def main():
        errors, loop = [], asyncio.get_running_loop()
        loop.set_exception_handler(lambda loop, context: errors.append(context["exception"]))
        with sim.use(sim.stream()):
            task = asyncio.create_task(look())
        failures.append(RuntimeError("no such stream"))
        await task
        assert [str(error) for error in errors] == ["no such stream"]

    def place_or_fail(placement):
        if failures:
            raise failures.pop()
        SimulatedDevices.place(sim, placement)

    failures = []
    with SimulatedDevices() as sim:
        monkeypatch.setattr(sim, "place", place_or_fail)
        at.run(main())


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_compiled_functions_work_in_each_tasks_modes():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend)
    def model(x):
        y = torch.mm(x, weight)
        gc.collect(0)  # A graph break, at which the runtime's own hook runs.
        return y.sin()

    async def serve(context):
        with context():
            for _ in range(3):
                result, expected = model(INPUT), torch.mm(INPUT, weight).sin()
                torch.testing.assert_close(result, expected)
                assert result.requires_grad == expected.requires_grad
                await pause()

    async def main():
        await asyncio.gather(*map(serve, contexts))
        compiled = len(graphs)
        await asyncio.gather(*map(serve, contexts))
        assert len(graphs) == compiled >= len(contexts)

    weight = torch.ones(2, 2, requires_grad=True)
    contexts = [contextlib.nullcontext, torch.inference_mode, CONTEXTS["bfloat16"]]
    at.run(main())

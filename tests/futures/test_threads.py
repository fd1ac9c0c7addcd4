import asyncio
import functools
import pickle
import threading

import cloudpickle
import pytest
import torch

import aiotensor as at
from aiotensor._futures.threads import executor_owner


class Gate:
    """Blocks a worker thread until the test opens it."""

    def __init__(self):
        self.reached, self.open = threading.Event(), threading.Event()

    def __call__(self):
        self.reached.set()
        assert self.open.wait(30)

    async def wait(self):
        assert await asyncio.to_thread(self.reached.wait, 30)


class Model:
    def __init__(self):
        self.log = []

    @at.offload
    def run(self, name, gate=None):
        self.log.append(f"start {name}")
        if gate:
            gate()
        self.log.append(f"end {name}")

    @at.offload
    def note(self, name):
        self.log.append(name)


@at.offload
def double(n):
    return 2 * n


async def test_a_thread_has_the_callers_state_and_keeps_none():
    model = torch.nn.Linear(2, 2)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        y = await at.to_thread(model, torch.ones(2))
    assert (y.requires_grad, y.dtype) == (False, torch.bfloat16)
    lane = at.offload(lambda fn: fn())
    await lane(lambda: torch.set_grad_enabled(False))
    assert await lane(torch.is_grad_enabled)


async def test_a_threads_kernels_are_covered(rig):
    with rig.use(rig.stream()):
        x, context = rig.tensor([0.0]), at.current_context()
        rig.hold()
        future = at.to_thread(lambda: (x.fill_(7), at.current_context())[1])
    assert await future.ordered() == context
    assert not future.done()
    y = x + 1
    rig.release()
    assert y.item() == 8


async def test_one_objects_calls_take_turns_and_a_cancelled_one_keeps_its_turn():
    model, other, gate = Model(), Model(), Gate()
    running, waiting, last = model.run("a", gate), model.run("b"), model.note("c")
    await gate.wait()
    running.cancel()
    waiting.cancel()
    await other.run("elsewhere")
    assert model.log == ["start a"]
    gate.open.set()
    await last
    assert model.log == ["start a", "end a", "c"]


async def test_one_owners_functions_take_turns_with_earlier_local_calls():
    log, gate = [], Gate()
    first, second = at.offload(lambda fn: fn()), at.offload(log.append)
    calls = [first(lambda: (gate(), log.append("local")))]
    await gate.wait()
    executor_owner.set(owner := Model())
    calls += first(lambda: log.append("first")), second("second")
    await asyncio.wait(calls, timeout=0.02)
    gate.open.set()
    await asyncio.gather(*calls)
    assert log == ["local", "first", "second"]
    del owner


async def test_kernels_of_successive_turns_are_ordered(rig):
    total = rig.tensor([1.0])
    await at.ready(total)
    step = at.offload(lambda fn: fn())
    with rig.use(rig.stream()):
        rig.hold()
        first = step(lambda: total.add_(1))
    with rig.use(rig.stream()):
        second = step(lambda: total.mul_(2))
        await second.ordered()
    rig.release()
    await asyncio.gather(first, second)
    assert total.item() == 4


async def test_concurrency():
    barrier = threading.Barrier(3, timeout=30)
    meet = at.offload(concurrency=3)(barrier.wait)
    assert sorted(await asyncio.gather(meet(), meet(), meet())) == [0, 1, 2]


async def test_a_generator_has_its_own_state_and_is_cleaned_up_on_its_thread():
    log = []

    @at.offload
    def count():
        try:
            with torch.no_grad():
                for n in range(10):
                    log.append(n)
                    yield n, torch.is_grad_enabled()
        finally:
            log.append(threading.current_thread() is threading.main_thread())

    items = count()
    assert [await anext(items), await anext(items)] == [(0, False), (1, False)]
    assert torch.is_grad_enabled()
    await items.aclose()
    assert log == [0, 1, False]
    assert len([item async for item in count()]) == 10


async def test_a_generator_cancelled_mid_step_is_closed_after_the_step():
    gate, log = Gate(), []

    @at.offload(concurrency=2)
    def slow():
        try:
            yield gate()
        finally:
            log.append("closed")

    task = asyncio.ensure_future(anext(slow()))
    await gate.wait()
    task.cancel()
    await asyncio.sleep(0.01)
    gate.open.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert log == ["closed"]


async def test_offloaded_functions_can_be_pickled():
    assert pickle.loads(pickle.dumps(double)) is double
    assert await pickle.loads(cloudpickle.dumps(at.offload(lambda n: n + 1)))(1) == 2


async def test_mistakes():
    with pytest.raises(TypeError, match="just await it"):
        at.offload(asyncio.sleep)
    with pytest.raises(TypeError, match="takes a function"):
        at.to_thread(3)
    with pytest.raises(ValueError, match="at least 1"):
        at.offload(concurrency=0)


async def test_a_method_under_another_decorator_takes_its_objects_turns():
    class Decorated(Model):
        @torch.no_grad()
        @at.offload
        def thread(self):
            return threading.current_thread()

        @at.offload
        def plain(self):
            return threading.current_thread()

    model = Decorated()
    assert await model.thread() is await model.plain() is not await Decorated().thread()


async def test_what_would_not_bind_is_not_bound():
    class Holder:
        layer = at.offload(torch.nn.Identity())
        size = at.offload(len)

    assert (await Holder().layer(3), await Holder().size("ab")) == (3, 2)


async def test_misplaced_decorators_and_calls_say_what_to_do():
    for kind in (staticmethod, classmethod):
        with pytest.raises(TypeError, match=f"@{kind.__name__} above"):
            at.offload(kind(print))
    with pytest.raises(TypeError, match="@batched above"):
        at.offload(at.batched(2)(print))
    with pytest.raises(TypeError, match="just await it"):
        at.to_thread(functools.partial(asyncio.sleep, 1))
    for inner in (double, at.batched(2)(double)):
        with pytest.raises(RuntimeError, match=r"double.*plain function"):
            await at.offload(lambda inner=inner: inner(1))()


async def test_a_generator_that_has_ended_takes_no_further_turn():
    class Source(Model):
        @at.offload
        def items(self):
            yield from ()

    source, gate = Source(), Gate()
    end = asyncio.ensure_future(anext(source.items(), "end"))
    await asyncio.sleep(0)
    blocked = source.run("blocked", gate)
    await asyncio.wait([end], timeout=3)
    ended = end.done()
    gate.open.set()
    await blocked
    assert ended

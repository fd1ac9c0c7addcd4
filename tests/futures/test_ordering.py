"""The device side of futures, on simulated devices and on each real backend."""

import asyncio
import functools
import gc
import itertools
import threading
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotensor as at
from aiotensor._futures.device_value import record_value
from aiotensor._futures.poller import poller_of
from aiotensor.testing import SimulatedDevices


class Box:
    def __init__(self, tensor):
        self.tensor = tensor


async def turns(count=20):
    for _ in range(count):
        await asyncio.sleep(0)


def pending_write(rig, make=at.ready):
    """A future of a tensor that a held side stream has yet to fill with 7."""
    with rig.use(rig.stream()):
        x = rig.tensor([0.0])
        rig.hold()
        return make(x.fill_(7))


async def test_await_resumes_only_when_the_work_is_done(rig):
    future = pending_write(rig)
    await turns()
    assert not future.done()
    assert future.devices == (rig.device,)
    rig.release()
    assert (await future).item() == 7


async def test_ordered_runs_ahead_of_the_device(rig):
    future = pending_write(rig)
    y = await future.ordered() + 1
    assert not future.done()
    rig.release()
    assert y.item() == 8


@pytest.mark.parametrize("flatten", [False, True])
async def test_then_runs_at_set_on_another_ordered_stream(rig, flatten):
    seen = []

    def callback(x):
        seen.append(at.current_context())
        return at.ready(Box(x * 2)) if flatten else Box(x * 2)

    parent = pending_write(rig)
    child = parent.then(callback)
    assert seen[0] not in (parent.context, at.current_context())
    await turns()
    assert not child.done()
    rig.release()
    assert (await child).tensor.item() == 14


async def test_a_chain_keeps_its_stream_and_a_second_branch_gets_another(rig):
    parent = pending_write(rig).then(lambda x: x + 1)
    first, second = parent.then(lambda x: x * 2), parent.then(lambda x: x + 1)
    assert parent.context == first.context != second.context
    rig.release()
    assert [(await first).item(), (await second).item()] == [16, 9]


@pytest.mark.parametrize("between", range(9))
async def test_a_callback_shares_no_stream_with_the_latest_others(rig, between):
    source = at.ready(rig.tensor([1.0]))
    parent = source.then(torch.neg)
    others = [source.then(torch.neg) for _ in range(between)]
    latest = [*others, parent.then(torch.neg), parent.then(torch.neg)][-8:]
    assert all(a.context != b.context for a, b in itertools.combinations(latest, 2))
    await asyncio.gather(*others, *latest)


async def test_a_callbacks_own_futures_do_not_wait_for_each_other(rig):
    async def both(x):
        slow = at.ready(x).then(lambda x: rig.hold() or x + 1)
        quick = at.ready(x).then(lambda x: x * 2)
        assert at.current_context() != slow.context != quick.context
        rig.release()
        return await slow + await quick

    assert (await at.ready(rig.tensor([3.0])).then(both)).item() == 10


async def test_then_in_a_given_context(rig):
    with rig.use(rig.stream()):
        context = at.current_context()
    child = pending_write(rig).then(lambda x: (x + 1, at.current_context()), context=context)
    rig.release()
    y, seen = await child
    assert (y.item(), seen) == (8, context)


async def test_an_async_callback_keeps_its_stream(rig):
    async def callback(x):
        y = x + 1
        await turns(2)
        return y * 2

    child = pending_write(rig).then(callback)
    await turns()
    assert not child.done()
    rig.release()
    assert (await child).item() == 16


@pytest.mark.parametrize("returned", [None, "future"])
async def test_a_copy_to_the_host_is_covered_though_no_value_shows_it(rig, returned):
    pinned = rig.backend.pinned(4).view(torch.float32).fill_(0)
    unrelated = at.Future()
    unrelated.set_result(None)

    def copy(x):
        pinned.copy_(x, non_blocking=True)
        return returned and unrelated

    child = pending_write(rig).then(copy)
    await turns()
    assert not child.done()
    rig.release()
    await child
    assert pinned.item() == 7


async def test_set_result_records_on_the_setting_thread(rig):
    future = at.Future()
    thread = threading.Thread(target=pending_write, args=(rig, future.set_result))
    thread.start()
    thread.join()
    await turns()
    assert not future.done()
    rig.release()
    assert (await future).item() == 7


async def test_await_restores_the_awaiters_stream_without_a_runtime(rig):
    async def worker():
        with rig.use(rig.stream()):
            mine = at.current_context()
            for _ in range(3):
                await at.ready()
                assert at.current_context() == mine

    with at.current_context():
        await asyncio.gather(worker(), worker())


CONSUMERS = {
    "await": lambda future: future,
    "ordered": lambda future: future.ordered(),
    "shield": asyncio.shield,
    "wait_for": lambda future: asyncio.wait_for(future, 60),
}


@pytest.mark.parametrize("already_done", [False, True])
@pytest.mark.parametrize("how", [*CONSUMERS, "gather"])
async def test_the_value_is_safe_to_free_on_the_consumers_stream(rig, runtime, how, already_done):
    producer = rig.stream()
    with rig.use(producer):
        future = at.ready(rig.tensor([5.0]))
    if already_done:
        await asyncio.wait([future])
    with rig.use(rig.stream()):
        if how == "gather":
            [x] = await asyncio.gather(future)
        else:
            x = await CONSUMERS[how](future)
        freed = weakref.ref(x)
        while not future.done():
            await turns(1)
        del future
        await turns(3)
        rig.hold()
        y = x * 2
        del x
        assert freed() is None
        with rig.use(producer):
            others = [rig.tensor([9.0]) for _ in range(2)]
        rig.release()
        assert y.item() == 10
    del others


async def test_a_timeout_fires_and_the_memory_is_held_until_the_kernel_ends(rig):
    future = pending_write(rig)
    held = weakref.ref(await future.ordered())
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(future, 0.01)
    poller = poller_of(asyncio.get_running_loop())
    count, age = poller.pending()
    assert count == 1
    assert age > 0
    assert held() is not None
    rig.release()
    while poller.pending()[0]:
        await asyncio.sleep(0.001)
    assert held() is None


async def test_a_held_stream_delays_no_other(rig):
    slow = pending_write(rig)
    with rig.use(other := rig.stream()):
        quick = at.ready()
    if hasattr(rig.backend, "advance"):
        rig.backend.advance(other)
    await quick
    assert not slow.done()


async def test_wrap_an_event_and_a_stream(rig):
    side = rig.stream()
    with rig.use(side):
        x = rig.tensor([0.0])
        rig.hold()
        x.fill_(7)
    futures = [at.wrap(side), at.wrap(side.record_event())]
    await turns()
    assert not any(future.done() for future in futures)
    await futures[1].ordered()
    y = x + 1
    rig.release()
    assert await asyncio.gather(*futures) == [None, None]
    assert y.item() == 8


async def test_a_side_stream_forks_and_joins(rig):
    x = rig.tensor([0.0])
    rig.hold()
    x.fill_(7)
    outer = at.current_context()
    with at.stream(x) as side:
        assert at.current_context().streams[0] == side != outer.streams[0]
        y = x + 1
        del x
        with outer:
            rig.tensor([9.0])
    assert at.current_context() == outer
    z = y * 2
    rig.release()
    assert z.item() == 16


async def test_a_side_streams_output_is_not_reused_under_the_outer_stream(rig, runtime):
    with at.stream():
        made = [rig.tensor([5.0])]
    entered, freed = asyncio.Event(), asyncio.Event()

    async def neighbour():
        with at.stream():
            entered.set()
            await freed.wait()
            return rig.tensor([9.0])

    task = asyncio.create_task(neighbour())
    await entered.wait()
    rig.hold()
    y = made.pop() * 2
    freed.set()
    await task
    rig.release()
    assert y.item() == 10


def test_a_side_stream_on_the_cpu_is_no_stream():
    with at.stream(torch.ones(1), device="cpu") as side:
        assert side is None


# Several devices, and faults


async def test_a_callback_runs_on_the_device_of_set_and_may_move_its_result(sim_devices):
    sim, future = sim_devices, at.Future()
    child = future.then(lambda x: (at.current_context().device, x.to(sim.device(0)) + 1))
    with sim.use(sim.stream(1)):
        future.set_result(sim.tensor([1.0], device=1))
    with sim.use(sim.stream(0)):
        device, y = await child.ordered()
        assert (device, y.item(), child.devices) == (sim.device(1), 2, (sim.device(0),))


async def test_a_value_on_two_devices_waits_for_both(sim_devices):
    sim, streams = sim_devices, [sim_devices.stream(0), sim_devices.stream(1)]
    with sim.use(streams[0]), sim.use(streams[1]):
        future = at.ready([sim.tensor([1.0], device=index) for index in (0, 1)])
    sim.advance(streams[0])
    await turns()
    assert not future.done()
    sim.advance(streams[1])
    assert [x.item() for x in await future] == [1, 1]


async def test_work_on_the_producers_device_is_waited_for_there(sim_devices):
    """The value lies on device 0, which is also the consumer's."""
    sim = sim_devices
    value, written = sim.tensor([0.0], device=0), sim.tensor([0.0], device=1)
    side = sim.new_stream(1)
    sim.order(side, sim.current_stream(1))
    with sim.placed(side):
        written.fill_(7)
        future = at.ready(value)
    await future.ordered()
    result = written + 1
    sim.auto = True
    assert result.item() == 8 and not sim.races


DEVICES = st.integers(0, 2)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(DEVICES, st.sets(DEVICES), st.sets(DEVICES), st.booleans()), max_size=12))
def test_remembered_streams_are_those_that_the_value_concerns(steps):
    """Devices come into use between two visits to a position."""
    with SimulatedDevices(3) as sim:
        side = functools.cache(sim.new_stream)
        sim.tensor([0.0], device=2)
        for current, moved, used, covers in steps * 2:
            sim.place(None)
            sim.place(sim.with_streams(None, current, map(side, moved)))
            value = [sim.tensor([0.0], device=device) for device in used]
            active = {*sim.contexts}
            wanted = used if not covers else used | ({current} & active) if used else active
            recorded = record_value(value, covers, None).events
            assert {*recorded} == {*map(sim.current_stream, wanted)}
            assert {*sim.contexts} == active


async def test_an_undeclared_device_is_named(sim_devices):
    future = at.Future(devices=[sim_devices.device(0)])
    future.set_result({"x": sim_devices.tensor([1.0], device=1)})
    with pytest.raises(ValueError, match=r"on \w+:1, but .* for \w+:0"):
        await future


async def test_a_fault_fails_what_is_pending_on_that_device_alone(sim_devices):
    sim = sim_devices
    with sim.use(sim.stream(1)):
        doomed = [at.ready(sim.tensor([1.0], device=1)) for _ in range(3)]
        doomed.append(doomed[0].then(lambda x: x + 1))
        healthy_tensor = sim.tensor([1.0], device=0)
        sim.fault(1)
        doomed.append(at.ready())
    healthy = at.ready(healthy_tensor)
    sim.advance()
    errors = await asyncio.gather(*doomed, return_exceptions=True)
    assert [type(error) for error in errors] == [at.DeviceError] * 5
    assert (await healthy).item() == 1


async def test_a_fault_is_logged_only_where_nobody_took_the_value(sim_devices, logged):
    await at.ready().ordered()
    at.ready().then(str).then(str)
    sim_devices.fault()
    await turns()
    gc.collect()
    assert [type(context["exception"]) for context in logged] == [at.DeviceError]


async def test_callbacks_and_ordered_on_a_lone_device():
    with SimulatedDevices(1) as sim:
        with sim.use(sim.stream()):
            parent = at.ready(sim.tensor([1.0]))
        child = parent.then(lambda x: x + 1)
        assert child.context not in (parent.context, at.current_context())
        y = await child.ordered() + 1
        assert not child.done()
        assert y.item() == 3
        await child


async def test_await_restores_the_awaiters_stream_if_the_runtime_has_ended(sim_devices):
    future, before = at.Future(), at.current_context()

    async def wait():
        await future
        return at.current_context()

    async with at.runtime():
        waiting = asyncio.create_task(wait())
        await asyncio.sleep(0)
    with sim_devices.use(sim_devices.stream()):
        future.set_result(None)
        assert await waiting == before

"""A result may be memory that its function reuses. Its waiters still see it as it was returned."""

import asyncio
import collections
import dataclasses
import datetime
import functools
import gc
import threading
import weakref

import anyio
import numpy
import pytest
import torch

import aiotensor as at
from aiotensor._futures.freshness import is_fresh
from tests.rpc.waiting import until
from tests.wrappers import WRAPPERS, each_wrapper


def reusing(size=4):
    buffer = torch.zeros(size)
    return buffer, at.offload(lambda value: buffer.fill_(value))


@each_wrapper
async def test_each_awaiter_reads_its_own_result_in_the_same_buffer(wrapper):
    buffer, fill = reusing()
    fill = wrapper(fill)

    async def caller(value):
        result = await fill(value)
        threading.Event().wait(0.0005)  # The worker thread may run now, if it is allowed to.
        return result is buffer, result.tolist()

    assert await asyncio.gather(*map(caller, range(30))) == [(True, [n] * 4) for n in range(30)]


@each_wrapper
@pytest.mark.parametrize("size", [4, 100_000])
async def test_each_reply_is_its_own_calls(local, wrapper, size):
    service = at.Service()
    service.expose(wrapper(reusing(size)[1]), name="fill")
    peer = await local(service)
    replies = await asyncio.gather(*(at.rpc_call(peer, "fill", n) for n in range(60)))
    assert [reply.unique().tolist() for reply in replies] == [[n] for n in range(60)]


@each_wrapper
@pytest.mark.parametrize("form", ["tensor", "array", "lists", "bytes", "records"])
async def test_each_row_is_its_own_callers(wrapper, form):
    @dataclasses.dataclass
    class Record:
        values: list

    rows, write, read = {
        "tensor": (torch.zeros(4, 1), torch.Tensor.fill_, int),
        "array": (numpy.zeros((4, 1)), numpy.ndarray.fill, sum),
        "lists": ([[0] for _ in range(4)], lambda row, n: row.__setitem__(0, n), sum),
        "bytes": ([bytearray(1) for _ in range(4)], lambda row, n: row.__setitem__(0, n), sum),
        "records": (
            [Record([0]) for _ in range(4)],
            lambda row, n: row.values.__setitem__(0, n),
            lambda row: row.values[0],
        ),
    }[form]

    def fill(numbers):
        for row, number in zip(rows, numbers, strict=False):
            write(row, number)
        return rows[: len(numbers)]

    batched = at.batched(4)(wrapper(at.offload(fill)))
    assert list(map(read, await asyncio.gather(*map(batched, range(61))))) == list(range(61))


@pytest.mark.parametrize(
    "kind", [lambda fn: fn, at.offload, lambda fn: functools.partial(at.offload(fn))]
)
async def test_a_row_that_is_no_data_keeps_its_identity_and_is_seen_unchanged(local, kind):
    class Cell:
        value = None

    cells = [Cell(), Cell()]

    @at.batched(2)
    @kind
    def fill(numbers):
        for cell, number in zip(cells, numbers, strict=False):
            cell.value = number
        return cells[: len(numbers)]

    async def read(number):
        cell = await fill(number)
        assert cell in cells
        return cell.value

    assert await asyncio.gather(*map(read, range(40))) == list(range(40))


@pytest.mark.parametrize("wrapper", ["plain", "coroutine", "wait_for"])
async def test_live_weights_are_sent_in_one_version(local, wrapper):
    class Learner:
        def __init__(self):
            self.version, self.weights = 0, [torch.zeros(20_000) for _ in range(10)]

        @at.offload
        def step(self):
            for weight in self.weights:
                weight.add_(1)
            self.version += 1

        @at.offload
        def _get(self):
            return self.version, self.weights

        get = WRAPPERS[wrapper](_get)

        @at.offload
        def stream(self):
            yield self.version, self.weights

    async def first_item():
        async with at.rpc_stream(learner, "stream") as items:
            return await anext(items)

    async with at.remote(await local(Learner), Learner) as learner:
        for ask in [first_item, lambda: at.rpc_call(learner, "get")] * 10:
            (version, weights), *_ = await asyncio.gather(
                ask(), *(at.rpc_call(learner, "step") for _ in range(4))
            )
            assert torch.cat(weights).unique().tolist() == [version]


async def test_task_groups_pass_a_result_on_in_time():
    _, fill = reusing()

    async def in_asyncio(value):
        async def child():
            return await fill(value)

        async with asyncio.TaskGroup() as group:
            task = group.create_task(child())
        return task.result()

    async def in_anyio(value):
        async def child():
            results.append(await fill(value))

        results = []
        async with anyio.create_task_group() as group:
            group.start_soon(child)
        return results[0]

    async def as_completed(value):
        return await next(iter(asyncio.as_completed([fill(value)])))

    async def read(call, value):
        return (await WRAPPERS["deep"](call)(value))[0].item()

    for call in in_asyncio, in_anyio, as_completed:
        assert await asyncio.gather(*(read(call, n) for n in range(50))) == list(range(50))


async def test_results_that_nobody_awaits_or_awaits_late_hold_up_nothing():
    buffer, fill = reusing()
    unawaited, cancelled, *late = map(fill, range(6))
    cancelled.cancel()
    async with asyncio.timeout(20):
        for future in [*reversed(late), unawaited]:
            assert await future is buffer


def test_a_turn_does_not_outlast_its_loop():
    _, fill = reusing()

    async def start(value):
        future = fill(value)
        future.add_done_callback(lambda _: asyncio.get_running_loop().stop())
        return await future

    stopped = asyncio.new_event_loop()
    task = stopped.create_task(start(1))
    stopped.run_forever()

    async def later():
        return await asyncio.wait_for(fill(2), 20)

    assert asyncio.run(later())[0] == 2
    stopped.run_until_complete(task)
    stopped.close()


@pytest.mark.parametrize("wrapper", [lambda fn: fn, functools.partial])
async def test_fresh_results_do_not_wait_for_the_loop(wrapper):
    last_ran = threading.Event()

    @wrapper
    @at.offload
    def make(number):
        if number == 3:
            last_ran.set()
        return {"y": torch.full((2, 2), number)[0], "notes": [numpy.ones(2), "text"]}

    calls = [make(number) for number in range(4)]
    assert last_ran.wait(20)
    assert [result["y"][0] for result in await asyncio.gather(*calls)] == [0, 1, 2, 3]


@pytest.mark.parametrize("wrapper", ["plain", "coroutine", "then", "wrap", "ordered"])
async def test_a_device_buffer_is_not_overwritten_under_its_readers_kernels(rig, runtime, wrapper):
    buffer = rig.tensor([0.0])
    await at.ready(buffer)
    fill = at.offload(lambda value: buffer.fill_(value))
    call = (
        (lambda value: fill(value).ordered()) if wrapper == "ordered" else WRAPPERS[wrapper](fill)
    )

    async def caller(value):
        with rig.use(rig.stream()):
            return await at.ready(await call(value) * 2)

    results = await asyncio.gather(*map(caller, range(8)))
    assert [result.item() for result in results] == [2 * n for n in range(8)]


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    content: object


KEPT = {
    "tensor": torch.ones(4),
    "array": numpy.ones(4),
    "list": [1],
    "bytes": bytearray(16),
    "tuple": ([],),
    "parameter": torch.ones(2, requires_grad=True),
}
KEPT["parameter"].sum().backward()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("around", [lambda x: x, lambda x: {"a": [Box(Pair(x, x)), 1.5]}])
@pytest.mark.parametrize(
    ("make", "fresh"),
    [
        (lambda: torch.ones(4), True),
        (lambda: torch.ones(2, 2)[:, 0], True),
        (lambda: torch.ones(2, 2).unbind(), True),
        (lambda: [base := torch.ones(2, 2), base.T], True),
        (lambda: numpy.ones(4)[::2], True),
        (lambda: [bytearray(2), datetime.date.max, torch.float32, torch.Size([1]), int], True),
        (lambda: KEPT["tensor"], False),
        (lambda: KEPT["tensor"][:2], False),
        (lambda: KEPT["tensor"].detach(), False),
        (lambda: KEPT["parameter"].grad, False),
        (lambda: KEPT["array"][:2], False),
        (lambda: torch.from_numpy(KEPT["array"]), False),
        (lambda: torch.frombuffer(KEPT["bytes"], dtype=torch.uint8), False),
        (lambda: torch.from_dlpack(KEPT["array"]), False),
        (lambda: numpy.frombuffer(KEPT["bytes"]), False),
        (lambda: memoryview(KEPT["bytes"]), False),
        (lambda: KEPT["list"], False),
        (lambda: KEPT["tuple"], False),
        (lambda: KEPT.values(), False),
        (lambda: iter(KEPT["list"]), False),
    ],
)
def test_only_what_nothing_else_leads_to_is_fresh(make, fresh, around, mode):
    with mode():
        box = [around(make())]
    assert is_fresh(box) is fresh


@pytest.mark.parametrize("way", ["gather", "later"])
async def test_a_result_that_is_asked_for_late_is_still_its_own(way):
    _, fill = reusing()

    async def caller(value):
        future = fill(value)
        if way == "gather":
            return (await asyncio.gather(future, asyncio.sleep(0.02)))[0][0].item()
        await asyncio.sleep(0.02)
        return (await future)[0].item()

    assert await asyncio.gather(*map(caller, range(6))) == list(range(6))


async def test_a_late_result_keeps_its_identity_if_unchanged_and_is_refused_if_too_large():
    weights = torch.zeros(20 << 20)
    step = at.offload(lambda by: weights.add_(by) if by else weights)

    async def other(by):
        await step(by)

    unchanged = step(0)
    await asyncio.create_task(other(0))
    assert await unchanged is weights
    changed = step(0)
    await asyncio.create_task(other(1))
    with pytest.raises(at.AiotensorError, match="changed this result"):
        await changed


async def test_a_reused_result_is_let_go_without_a_collection():
    labels, alive = ["a"], []
    predict = at.offload(lambda: (torch.ones(4), labels))
    gc.disable()
    try:
        for _ in range(5):
            alive.append(weakref.ref((await predict())[0]))
        await until(lambda: not any(reference() is not None for reference in alive))
    finally:
        gc.enable()


@pytest.mark.parametrize("fresh", [True, False])
async def test_a_reply_waits_for_its_copy_from_the_device(rig, local, fresh):
    labels = ["a"]

    @at.offload
    def predict(value):
        return rig.tensor([value]).to("cpu", non_blocking=True), list(labels) if fresh else labels

    peer = await local(predict)
    rig.hold()
    calls = [at.rpc_call(peer, predict, value) for value in (5.0, 6.0)]
    await asyncio.sleep(0.05)
    rig.release()
    assert [y.item() for y, _ in await asyncio.gather(*calls)] == [5, 6]


async def test_callers_that_get_one_object_each_get_a_row_of_their_own():
    @at.batched(4)
    def once_for_all(items):
        return [{"y": torch.ones(1), "log": []}] * len(items)

    async def caller():
        row = await once_for_all(0)
        row["log"].append(row["y"].mul_(2).item())
        return row["log"]

    assert await asyncio.gather(caller(), caller(), caller()) == [[2]] * 3

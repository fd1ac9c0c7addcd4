import asyncio
import collections
import dataclasses
import threading

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotensor as at
from aiotensor._batching.rows import Rows


def as_async(fn):
    async def run(*args, **kwargs):
        await asyncio.sleep(0)
        return fn(*args, **kwargs)

    return run


KINDS = {"plain": lambda fn: fn, "offloaded": at.offload, "async": as_async}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def recording(kind=KINDS["plain"], max_size=4, **options):
    """A batched identity function, and the batches that it has seen."""
    seen = []

    def identity(items, *args, **kwargs):
        seen.append(items if isinstance(items, list) else items.tolist())
        return items

    return at.batched(max_size, **options)(kind(identity)), seen


@each_kind
async def test_concurrent_calls_fill_batches_and_a_lone_one_goes_alone(kind):
    identity, seen = recording(kind)
    rows = await asyncio.gather(*(identity(torch.tensor(n)) for n in range(10)))
    assert [row.item() for row in rows] == list(range(10))
    assert await identity("lone") == "lone"
    assert seen == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9], ["lone"]]


@each_kind
async def test_good_bad_good(kind):
    invert = at.batched(8)(kind(lambda numbers: [1 / n for n in numbers]))
    good, bad, other = await asyncio.gather(*map(invert, (2, 0, 4)), return_exceptions=True)
    assert (good, type(bad), other) == (0.5, ZeroDivisionError, 0.25)


async def test_a_row_that_is_an_error_is_raised():
    check = at.batched(8)(lambda items: [item or KeyError() for item in items])
    good, bad = check(1), check(0)
    assert await good == 1
    with pytest.raises(KeyError):
        await bad


async def test_only_like_calls_share_a_batch():
    identity, seen = recording(max_size=64)
    zero = torch.zeros(1)
    calls = [identity(zero), identity(zero.long()), identity(torch.zeros(2)), identity(zero + 1)]
    with torch.no_grad():
        calls.append(identity(zero + 2))
    options = {"a": 1, "b": True, "c": 1, "d": [1, {2}], "e": [1, {2}], "f": numpy.ones(2)}
    calls += (identity(name, option=option) for name, option in options.items())
    calls.append(identity("g", option=numpy.zeros(2)))
    await asyncio.gather(*calls)
    assert seen[:4] == [[[0], [1]], [[0]], [[0, 0]], [[2]]]
    assert seen[4:] == [["a", "c"], ["b"], ["d", "e"], ["f"], ["g"]]


async def test_methods_batch_by_object_and_take_the_item_by_name():
    class Scale:
        def __init__(self, factor):
            self.factor, self.sizes = factor, []

        @at.batched(8)
        @at.offload
        def apply(self, xs, shift=0):
            self.sizes.append(len(xs))
            return [x * self.factor + shift for x in xs]

    two, ten = Scale(2), Scale(10)
    assert await asyncio.gather(two.apply(1), ten.apply(1), two.apply(xs=2)) == [2, 10, 4]
    assert (two.sizes, ten.sizes) == ([2], [1])
    await asyncio.sleep(0)
    assert not Scale.apply._queues.busy


@dataclasses.dataclass(frozen=True)
class Found:
    scores: torch.Tensor
    names: list


Best = collections.namedtuple("Best", "value extra")


async def test_nested_results_are_split_and_no_row_pins_its_batch():
    @at.batched(4)
    def detect(x):
        found = Found(x * 2, [f"n{len(row)}" for row in x])
        rows = [{"row": row} for row in x]
        return {"found": found, "best": Best(x.max(1), None), "array": x.numpy(), "rows": rows}

    _, row = await asyncio.gather(detect(torch.ones(3)), detect(torch.arange(3.0)))
    assert (row["found"].scores.tolist(), row["found"].names) == ([0, 2, 4], "n3")
    assert (row["best"].value.indices.item(), row["best"].extra) == (2, None)
    assert row["array"].base is None
    for tensor in (row["found"].scores, row["rows"]["row"]):
        assert tensor.untyped_storage().nbytes() == 12


@pytest.mark.parametrize("result", [[1], torch.tensor(1), "ab"])
async def test_a_result_without_a_row_each_fails_every_caller(result):
    wrong = at.batched(4)(lambda _: result)
    errors = await asyncio.gather(wrong(1), wrong(2), return_exceptions=True)
    assert all(isinstance(error, ValueError) and "row" in str(error) for error in errors)


@each_kind
async def test_a_reused_output_buffer(kind):
    buffer = torch.zeros(2)
    fill = at.batched(2)(kind(buffer.copy_))
    rows = await asyncio.gather(*(fill(torch.tensor(float(n))) for n in range(8)))
    assert [row.item() for row in rows] == list(range(8))


async def test_gradients_reach_each_item():
    xs = [torch.ones(2, requires_grad=True) for _ in range(2)]
    first, second = await asyncio.gather(*map(at.batched(2)(lambda x: x * 3), xs))
    (first + 2 * second).sum().backward()
    assert [x.grad.tolist() for x in xs] == [[3, 3], [6, 6]]


async def test_the_queue_is_bounded_and_a_cancelled_call_leaves_it():
    identity, seen = recording(max_queue=2)
    first, second, refused = identity(1), identity(2), identity(3)
    first.cancel()
    assert await asyncio.gather(second, identity(4)) == [2, 4]
    assert seen == [[2, 4]]
    with pytest.raises(at.Overloaded):
        await refused


async def test_max_wait_holds_a_batch_until_it_fills_or_time_is_up():
    patient, seen = recording(max_size=2, max_wait=60)
    first = patient(1)
    await asyncio.sleep(0.01)
    assert await asyncio.gather(first, patient(2)) == [1, 2]
    assert seen == [[1, 2]]
    assert await recording(max_wait=0.005)[0](3) == 3


async def test_calls_gather_while_a_batch_runs_and_a_rare_shape_gets_its_turn():
    gate, seen = threading.Event(), []

    @at.batched(2)
    @at.offload
    def slow(items, kind=None):
        gate.wait(30)
        seen.append(items)
        return items

    calls = []
    for n in range(20):
        calls.append(slow(n))
        await asyncio.sleep(0)
    calls.append(slow("rare", kind=1))
    gate.set()
    await asyncio.gather(*calls)
    assert seen[:3] == [[0], [1, 2], [3, 4]]
    assert seen.index(["rare"]) < 6


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(
        st.tuples(st.sampled_from(["ok", "ok", "bad", "cancel", "deadline"]), st.integers(0, 4))
    )
)
def test_every_remaining_caller_gets_its_own_row(plan):
    @at.batched(4)
    @at.offload
    def negate(x):
        assert (x >= 0).all()
        return -x

    async def caller(number, fate, turns):
        for _ in range(turns):
            await asyncio.sleep(0)
        call = negate(torch.tensor(-1 if fate == "bad" else number))
        if fate == "cancel":
            for _ in range(turns):
                await asyncio.sleep(0)
            call.cancel()
        try:
            row = await asyncio.wait_for(call, turns * 1e-4 if fate == "deadline" else 30)
        except AssertionError:
            assert fate == "bad"
        except (TimeoutError, asyncio.CancelledError):
            assert fate in ("cancel", "deadline")
        else:
            assert (fate != "bad", row.item()) == (True, -number)

    async def main():
        await asyncio.gather(*(caller(n, *step) for n, step in enumerate(plan)))

    at.run(main())


async def test_by_rpc_one_callers_deadline_leaves_the_batch_alone():
    service, release, sizes = at.Service(), asyncio.Event(), []

    @service.expose
    @at.batched(2, max_wait=60)
    async def double(x: torch.Tensor) -> torch.Tensor:
        sizes.append(len(x))
        await release.wait()
        return await at.rpc_call(peer, "twice", x)

    @service.expose
    def twice(x):
        return x * 2

    async with at.serve(service) as server, at.connect(server.address) as peer:
        hasty = at.rpc_call(peer.with_options(timeout=0.3), "double", torch.tensor(1))
        patient = at.rpc_call(peer, "double", torch.tensor(2))
        with pytest.raises(at.DeadlineExceeded):
            await hasty
        release.set()
        assert ((await patient).item(), sizes) == (4, [2])


@each_kind
async def test_device_items_are_ordered_after_their_callers(rig, kind):
    double, calls = at.batched(2)(kind(lambda x: x * 2)), []
    with rig.use(rig.stream()):
        await asyncio.gather(double(rig.tensor([0.0])), double(rig.tensor([0.0])))
        calls.append(double(rig.tensor([1.0])))
    with rig.use(rig.stream()):
        x = rig.tensor([0.0])
        rig.hold()
        calls.append(double(x.fill_(7)))
        del x
    await asyncio.sleep(0.02)
    assert not calls[1].done()
    rig.release()
    assert [row.item() for row in await asyncio.gather(*calls)] == [2, 14]


@each_kind
@pytest.mark.parametrize("width", [1, 300_000])
async def test_host_items_are_pinned_and_a_non_blocking_result_is_complete(rig, kind, width):
    def through_device(x):
        assert rig.backend.is_pinned(x)
        on_device = rig.backend.empty_like(x, 0).copy_(x, non_blocking=True)
        return (on_device * 2).to("cpu", non_blocking=True)

    double = at.batched(2)(kind(through_device))
    rows = await asyncio.gather(*(double(torch.full((width,), float(n))) for n in range(5)))
    assert [row.unique().item() for row in rows] == [0, 2, 4, 6, 8]
    assert not any(map(rig.backend.is_pinned, rows))


async def test_a_batch_is_copied_to_the_device_asked_for(rig):
    double = at.batched(2, device=rig.device)(at.offload(lambda x: x * 2))
    rows = await asyncio.gather(*(double(torch.full((300_000,), float(n))) for n in range(3)))
    assert [(row.device, row[-1].item()) for row in rows] == [(rig.device, n) for n in (0, 2, 4)]


def test_mistakes():
    with pytest.raises(TypeError, match="max_size=64"):
        at.batched(print)
    with pytest.raises(ValueError, match="max_size"):
        at.batched(0)
    with pytest.raises(TypeError, match=r"with torch\.no_grad"):
        at.batched(2)(torch.no_grad()(as_async(print)))


async def test_methods_of_every_kind():
    class Kinds:
        @classmethod
        @at.batched(4)
        def of_class(cls, items):
            return [(cls, item) for item in items]

        @staticmethod
        @at.batched(4)
        def static(items):
            return [len(items)] * len(items)

        @torch.no_grad()
        @at.batched(4)
        def decorated(self, items):
            return [(self, item) for item in items]

        free = recording()[0]

    one = Kinds()
    assert await asyncio.gather(Kinds.of_class(1), one.of_class(2)) == [(Kinds, 1), (Kinds, 2)]
    assert await asyncio.gather(Kinds.static(one), one.static(one)) == [2, 2]
    assert await one.decorated(1) == (one, 1)
    assert await Kinds.free(1) == 1


@dataclasses.dataclass
class Options:
    stop: list


async def test_a_batch_has_its_own_callers_arguments():
    @at.batched(2)
    def take(items, options):
        return [options.stop.pop()] * len(items)

    rows = await asyncio.gather(*(take(n, Options(["mine"])) for n in range(2)))
    assert rows == ["mine"] * 2
    calls = [take(n, Options(["other", "mine"])) for n in range(6)]
    assert await asyncio.gather(*calls) == ["mine"] * 6


async def test_arguments_that_only_compare_equal_do_not_share():
    show = at.batched(64)(lambda items, option: [(repr(option), len(items))] * len(items))
    cyclic = []
    cyclic += [cyclic] * 30
    unlike = [0.0, -0.0, {1}, {True}, Options([1]), Options([1.0]), cyclic]
    rows = await asyncio.gather(*(show(0, option) for option in unlike))
    assert rows == [(repr(option), 1) for option in unlike]
    alike = [float("nan"), float("nan"), Options([{2}]), Options([{2}])]
    assert {size for _, size in await asyncio.gather(*(show(0, each) for each in alike))} == {2}


async def test_an_argument_full_of_shared_parts_is_looked_at_once():
    option = []
    for _ in range(25):
        option = [option] * 4
    identity, seen = recording()
    await asyncio.gather(identity(1, option), identity(2, list(option)))
    assert seen == [[1, 2]]


async def test_unlike_arguments_are_not_compared_in_pairs():
    class Counted:
        comparisons = 0

        def __init__(self, seed):
            self.seed = seed

        def __eq__(self, other):
            Counted.comparisons += 1
            return self.seed == other.seed

    identity, _ = recording()
    await asyncio.gather(*(identity(n, Counted(n)) for n in range(100)))
    assert Counted.comparisons < 300


async def test_a_subclass_shares_no_batch_with_plain_tensors():
    class Tagged(torch.Tensor):
        pass

    identity, _ = recording()
    rows = await asyncio.gather(*map(identity, [torch.ones(1), torch.ones(1).as_subclass(Tagged)]))
    assert [type(row) for row in rows] == [torch.Tensor, Tagged]


@each_kind
@pytest.mark.parametrize("form", ["tensor", "view", "array"])
async def test_a_reused_pinned_output_buffer(rig, kind, form):
    buffer = rig.backend.pinned(8).view(torch.float32)

    def fill(x):
        buffer.copy_(
            rig.backend.empty_like(x, 0).copy_(x, non_blocking=True) + 1, non_blocking=True
        )
        return {"y": {"tensor": buffer, "view": buffer[:2], "array": buffer.numpy()}[form]}

    add = at.batched(2)(kind(fill))
    rig.hold()
    calls = [add(torch.tensor(float(n))) for n in range(8)]
    await asyncio.sleep(0.02)
    rig.release()
    assert [row["y"].item() for row in await asyncio.gather(*calls)] == list(range(1, 9))


@each_kind
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
async def test_batches_with_fresh_pinned_results_overlap(sim_devices, kind, mode):
    launched = []

    def through_device(x):
        launched.append(len(x))
        y = sim_devices.tensor(x).to("cpu", non_blocking=True)
        return Best(y, {"view": y[:]})

    identity = at.batched(2)(kind(through_device))
    with mode():
        calls = [identity(torch.tensor(n)) for n in range(6)]
    async with asyncio.timeout(30):
        while len(launched) < 3:
            await asyncio.sleep(0.001)
    await asyncio.sleep(0.01)
    assert not any(call.done() for call in calls)
    sim_devices.auto = True
    assert [row.value.item() for row in await asyncio.gather(*calls)] == list(range(6))


def test_a_kept_pinned_result_is_told_from_a_fresh_one(rig):
    with torch.inference_mode():
        kept, *fresh = (rig.tensor([1.0]).to("cpu", non_blocking=True) for _ in range(2))
    rows = Rows(kept, 1, "kept"), Rows(fresh.pop(), 1, "fresh")
    assert [each.borrows() for each in rows] == [True, False]


async def test_what_a_batch_has_the_loop_offload_is_not_cut_into_rows():
    loop, helper = asyncio.get_running_loop(), at.offload(lambda: "whole")

    async def ask():
        return await helper()

    @at.batched(2)
    @at.offload
    def outer(items):
        return [asyncio.run_coroutine_threadsafe(ask(), loop).result(30)]

    assert await outer(1) == "whole"


async def test_an_async_function_sees_errors_and_its_batchs_cancellation():
    log, started = [], asyncio.Event()

    @at.batched(2)
    async def wait(items):
        try:
            await at.to_thread(int, "x")
        except ValueError:
            started.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            log.append("cleaned up")

    call = wait(1)
    await started.wait()
    call.cancel()
    for _ in range(5):
        await asyncio.sleep(0)
    assert log == ["cleaned up"]

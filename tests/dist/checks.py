"""Checks that run in every rank of one launch, on any backend, and are reported by name.

Each makes its collectives before it asserts, so that a failure leaves the ranks in step.
"""

import asyncio
import copy
import dataclasses
import threading
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import aiotensor as at
from aiotensor import _device
from tests.dist import ranks

CHECKS = {}
OBJECTS, TENSORS, CONCURRENT, DDP = "objects", "tensors", "concurrent", "ddp"


def check(kind):
    def add(fn):
        CHECKS[fn.__name__] = fn, kind
        return fn

    return add


def names(*kinds):
    return [name for name, (_, kind) in CHECKS.items() if kind in kinds]


@dataclasses.dataclass
class Rank:
    rank: int
    size: int
    device: torch.device
    signals: dist.Store
    group: dist.ProcessGroup | None = None
    label: str = ""

    def tensor(self, data, dtype=torch.float32):
        data = torch.as_tensor(data, dtype=dtype)
        if self.device.type == "privateuseone":
            return _device.backend.tensor(data, self.device.index)
        return data.to(self.device)

    def each(self, fn):
        return [self.tensor(fn(rank)) for rank in range(self.size)]

    @property
    def total(self):
        return self.size * (self.size + 1) // 2

    async def late(self, name, start):
        """Rank 0 starts alone and must find its loop free; the others start only after that."""
        key = f"{self.label}/late/{name}"
        if self.rank:
            await ranks.signalled(self.signals, key)
            return await start()
        future = start()
        await asyncio.sleep(0.05)
        early = future.done()
        self.signals.set(key, "")
        value = await future
        assert not early, f"{name} was done before its peers had called it"
        return value


async def run(me, selected):
    for name in selected:
        try:
            async with asyncio.timeout(15):
                await CHECKS[name][0](me)
            ranks.report(me.label + name, None)
        except TimeoutError:
            ranks.report(me.label + name, traceback.format_exc())
            raise
        except BaseException:
            ranks.report(me.label + name, traceback.format_exc())


def verify(reports, name):
    errors = [each.get(name, f"not run; {each.get('raised', 'it died')}") for each in reports]
    assert not any(errors), "\n".join(f"rank {r}: {e}" for r, e in enumerate(errors) if e)


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


# Tensors


@check(CONCURRENT)
async def a_first_collective_waits_without_holding_the_loop(me):
    x = me.tensor([me.rank + 1.0] * 5)
    assert (await me.late("first", lambda: at.dist.all_reduce(x, group=me.group))) is x
    assert x.tolist() == [me.total] * 5


@check(TENSORS)
async def reductions(me):
    x, y, z = (me.tensor([me.rank + 1.0]) for _ in range(3))
    await at.dist.all_reduce(x, group=me.group)
    await at.dist.all_reduce(y, dist.ReduceOp.MAX, me.group)
    await at.dist.reduce(z, 1, group=me.group)
    part = await at.dist.reduce_scatter(
        me.tensor([0.0]), me.each(lambda to: [(me.rank + 1) * 10.0**to]), group=me.group
    )
    assert lists([x, y, part]) == [[me.total], [me.size], [me.total * 10**me.rank]]
    assert me.rank != 1 or z.tolist() == [me.total]


@check(TENSORS)
async def broadcast_gather_and_scatter(me):
    mine, root = me.tensor([me.rank]), me.rank == 1
    copied = await at.dist.broadcast(mine.clone(), 1, me.group)
    everyone = await at.dist.all_gather(me.each(lambda _: [-1]), mine, me.group)
    gathered = await at.dist.gather(mine, me.each(lambda _: [-1]) if root else None, 1, me.group)
    share = await at.dist.scatter(
        me.tensor([-1]), me.each(lambda to: [to * 2]) if root else None, 1, me.group
    )
    assert await at.dist.barrier(me.group) is None
    assert lists([copied, share]) == [[1], [me.rank * 2]]
    assert lists(everyone) == [[rank] for rank in range(me.size)]
    assert lists(gathered) == lists(everyone) if root else gathered is None


@check(CONCURRENT)
async def all_to_all_of_unequal_sizes(me):
    outputs = me.each(lambda source: [0] * (source + 1))
    inputs = me.each(lambda to: [me.rank * 10 + to] * (me.rank + 1))
    assert await at.dist.all_to_all(outputs, inputs, me.group) is outputs
    assert lists(outputs) == [[source * 10 + me.rank] * (source + 1) for source in range(me.size)]


@check(TENSORS)
async def send_and_recv(me):
    if me.rank == 0:
        sent = [at.dist.send(me.tensor([n]), 1, me.group) for n in range(3)]
        assert await asyncio.gather(*sent) == [None] * 3
    elif me.rank == 1:
        got = await asyncio.gather(*(at.dist.recv(me.tensor([-1]), 0, me.group) for _ in range(3)))
        assert lists(got) == [[0], [1], [2]]


@check(TENSORS)
async def strided_tensors(me):
    x, out = me.tensor([[me.rank + 1, 7], [me.rank + 1, 8]]), me.tensor([[0] * me.size] * 2)
    await at.dist.all_reduce(x[:, 0], group=me.group)
    with torch.inference_mode():
        await at.dist.all_gather(list(out.unbind(1)), x[:, 1], me.group)
    assert lists([x, out]) == [[[me.total, 7], [me.total, 8]], [[7] * me.size, [8] * me.size]]


@check(TENSORS)
async def then_and_ordered_see_the_result(me):
    doubled = at.dist.all_reduce(me.tensor([me.rank + 1]), group=me.group).then(lambda x: x * 2)
    ahead = await at.dist.all_reduce(me.tensor([me.rank + 1]), group=me.group).ordered() + 1
    assert lists([await doubled, ahead]) == [[2 * me.total], [me.total + 1]]


@check(CONCURRENT)
async def done_means_that_the_data_is_there(me):
    x, group = me.tensor([1.0]), me.group
    calls = {
        "all_reduce": lambda: at.dist.all_reduce(x, group=group),
        "reduce_scatter": lambda: at.dist.reduce_scatter(x, me.each(lambda _: [1]), group=group),
        "barrier": lambda: at.dist.barrier(group),
        "object": lambda: at.dist.all_gather_object(1, group=group),
    }
    for name, start in calls.items():
        await start()
        await me.late(name, start)
    assert x.tolist() == [me.size]


@check(CONCURRENT)
async def wrapped_works_are_truthful(me):
    x, y = me.tensor([1.0]), me.tensor([0.0])
    inputs = me.each(lambda _: [2])
    await at.dist.reduce_scatter(y, inputs, group=me.group)
    await at.dist.all_reduce(y, group=me.group)
    await me.late("wrap", lambda: at.wrap(dist.all_reduce(x, group=me.group, async_op=True)))
    start = lambda: at.wrap(dist.reduce_scatter(y, inputs, group=me.group, async_op=True))  # noqa: E731
    await me.late("wrap without a future", start)
    assert lists([x, y]) == [[me.size], [2 * me.size]]


@check(TENSORS)
async def cancelling_never_withdraws(me):
    x, key = me.tensor([1.0]), f"{me.label}/cancelled"
    if me.rank != 1:
        await ranks.signalled(me.signals, key)
    first = at.dist.broadcast_object(bytes(5000), 0, group=me.group)
    second = at.dist.all_reduce(x, group=me.group)
    if me.rank == 1:
        assert first.cancel() and second.cancel()
        me.signals.set(key, "")
    else:
        await second
    assert await at.dist.all_gather_object(me.rank, group=me.group) == list(range(me.size))
    await at.dist.barrier(me.group)
    assert x.tolist() == [me.size]


@check(TENSORS)
async def objects_and_tensors_started_together_never_mix(me):
    started, group = [], me.group
    for n in range(12):
        root, length = n % me.size, 3000 * (n % 3)
        value = [n, b"%d" % n * length, me.tensor([n])] if me.rank == root else None
        started += [
            at.dist.broadcast_object(value, root, group=group),
            at.dist.broadcast(me.tensor([n + me.rank] * 8, torch.uint8), root, group),
            at.dist.all_gather_object("x" * length * me.rank, group=group),
        ]
    got = await asyncio.gather(*started)
    for n in range(12):
        (number, text, inside), tensor, gathered = got[3 * n : 3 * n + 3]
        length = 3000 * (n % 3)
        assert (number, text, inside.tolist()) == (n, b"%d" % n * length, [n])
        assert tensor.tolist() == [n + n % me.size] * 8
        assert gathered == ["x" * length * rank for rank in range(me.size)]


@check(CONCURRENT)
async def a_queued_collective_reads_its_input_as_it_was_at_the_call(me):
    reused, freed, total = me.tensor([0.0]), me.tensor([me.rank]), me.tensor([me.rank + 1])
    outputs = [me.each(lambda _: [-1]) for _ in range(4)]

    def start():
        futures = [at.dist.all_gather_object(None, group=me.group)]  # It holds the queue.
        for turn in range(3):
            reused.fill_(10 * turn + me.rank)
            # Elsewhere the queue may be free by now, and a running collective borrows its input.
            futures.append(at.dist.all_gather(outputs[turn], given(reused), me.group))
        futures.append(at.dist.all_gather(outputs[3], given(freed), me.group))
        freed.untyped_storage().resize_(0)
        return asyncio.gather(*futures, at.dist.all_reduce(total, group=me.group))

    given = torch.clone if me.rank else lambda tensor: tensor
    await me.late("queued input", start)
    for turn, output in enumerate(outputs):
        assert lists(output) == [[10 * (turn % 3) + rank] for rank in range(me.size)]
    assert total.item() == me.total


@check(CONCURRENT)
async def a_collective_refuses_a_tensor_whose_storage_was_shrunk(me):
    tensor = me.tensor([1.0, 2.0])
    tensor.untyped_storage().resize_(4)
    with pytest.raises(RuntimeError, match="storage was shrunk"):
        await at.dist.all_reduce(tensor, group=me.group)


@check(CONCURRENT)
async def a_queued_collective_refuses_an_output_that_was_freed(me):
    output = me.tensor([1.0])

    def start():
        first = at.dist.all_gather_object(None, group=me.group)
        second = at.dist.all_reduce(output, group=me.group)
        if not me.rank:
            output.untyped_storage().resize_(0)
        return asyncio.gather(first, second, return_exceptions=True)

    _, result = await me.late("queued output", start)
    assert result.item() == me.size if me.rank else "resized or freed" in str(result)


@check(TENSORS)
async def a_queued_call_keeps_its_callers_stream(me):
    x = me.tensor([1.0])
    first = at.dist.all_gather_object(bytes(5000), group=me.group)
    with at.stream(x):
        if me.device.type == "cuda":
            torch.cuda._sleep(100_000_000)
        summed = at.dist.all_reduce(x + me.rank, group=me.group)
    assert (await summed).tolist() == [me.total]
    await first


# Objects


@dataclasses.dataclass
class Note:
    text: str


@check(OBJECTS)
async def a_string_and_a_list_with_a_device_tensor(me):
    text = await at.dist.broadcast_object("2023" if me.rank == 0 else None, 0, group=me.group)
    # The source has done its part by now, and doesn't need a later read to run its graph.
    me.signals.set(f"{me.label}/got/{me.rank}", "")
    await ranks.signalled(me.signals, *(f"{me.label}/got/{rank}" for rank in range(me.size)))
    value = [1, me.tensor([1.5, 2.5]), torch.arange(3)] if me.rank == 1 else None
    one, there, here = await at.dist.broadcast_object(value, src=1, group=me.group)
    assert (text, one, there.cpu().tolist(), here.tolist()) == ("2023", 1, [1.5, 2.5], [0, 1, 2])
    assert (there.device, here.device.type) == (me.device, "cpu")


@check(OBJECTS)
async def small_values_again_and_again(me):
    """On a device, a first round takes the buffers of the one before, if that is over."""
    for turn in range(3):
        values = [f"{turn} {place}" * (20 >> place) for place in range(turn + 1)]
        sent = [None if me.rank else value for value in values]
        calls = [at.dist.broadcast_object(value, 0, group=me.group) for value in sent]
        calls.append(at.dist.all_gather_object((turn, me.rank), group=me.group))
        assert await asyncio.gather(*calls) == [*values, [(turn, rank) for rank in range(me.size)]]


def sample(me, rank):
    """Small on rank 0, and on the others with parts of odd sizes in both kinds of memory."""
    count = 20_001 * rank
    return {
        "host": torch.arange(count).view(-1, 1).expand(-1, 2),
        "odd": torch.ones(count, dtype=torch.bool),
        "device": [me.tensor([rank] * 3 * rank, torch.int8), me.tensor(range(count))[::2]],
        "text": "é" * count,
    }


def assert_same(got, wanted):
    assert got["text"] == wanted["text"]
    for a, b in zip(*([v["host"], v["odd"], *v["device"]] for v in (got, wanted)), strict=True):
        assert (a.device, a.dtype) == (b.device, b.dtype)
        assert torch.equal(a.cpu(), b.cpu())


@check(OBJECTS)
async def gathered_and_scattered_values_of_unequal_sizes(me):
    everyone = [sample(me, rank) for rank in range(me.size)]
    from_all = await at.dist.all_gather_object(everyone[me.rank], group=me.group)
    at_root = await at.dist.gather_object(everyone[me.rank], 0, group=me.group)
    share = await at.dist.scatter_object(everyone if me.rank == 1 else None, 1, group=me.group)
    small = await at.dist.gather_object(me.rank, 1, group=me.group)
    letter = await at.dist.scatter_object("abcd"[: me.size], 0, group=me.group)
    assert (small, letter) == (list(range(me.size)) if me.rank == 1 else None, "abcd"[me.rank])
    assert (at_root is None) == (me.rank != 0)
    assert_same(share, everyone[me.rank])
    for gathered in filter(None, (from_all, at_root)):
        for got, wanted in zip(gathered, everyone, strict=True):
            assert_same(got, wanted)


@check(OBJECTS)
async def a_value_is_captured_at_the_call(me):
    value = [me.tensor([1.0] * 9000), torch.ones(9000)]
    first = at.dist.all_gather_object(bytes(5000), group=me.group)
    second = at.dist.all_gather_object(value, group=me.group)
    for tensor in value:
        tensor.zero_()
    value.clear()
    await first
    assert [[t.cpu().sum().item() for t in got] for got in await second] == [[9000] * 2] * me.size


@check(OBJECTS)
async def an_unencodable_value_fails_on_every_rank(me):
    bad, group = {"lock": threading.Lock()} if me.rank == 1 else bytes(9000), me.group
    errors = await asyncio.gather(
        at.dist.broadcast_object(bad, 1, group=group),
        at.dist.all_gather_object(bad, group=group),
        at.dist.gather_object(bad, 0, group=group),
        at.dist.scatter_object([0] * (me.size - 1) + [bad], 1, group=group),
        at.dist.scatter_object([], 1, group=group),
        return_exceptions=True,
    )
    assert await at.dist.broadcast_object(me.rank, 0, group=group) == 0
    assert "one for each rank" in str(errors.pop())
    for error in errors:
        assert isinstance(error, at.CodecError) and "lock" in str(error)
        assert me.rank == 1 or "rank 1" in str(error)


@check(OBJECTS)
async def only_allowed_types_are_built(me):
    allowed = await at.dist.all_gather_object(Note("a"), group=me.group, allow=[Note])
    pickled = await at.dist.all_gather_object(lambda: 7, group=me.group, trusted=True)
    with pytest.raises(at.CodecError, match="Note"):
        await at.dist.all_gather_object(Note("a"), group=me.group)
    assert (allowed, [fn() for fn in pickled]) == ([Note("a")] * me.size, [7] * me.size)


# DDP


class Scale:
    """The user's own object, which lives across two awaits."""

    def __init__(self, peak):
        self.peak, self.lock = peak, threading.Lock()


async def several_rounds(me, bucket):
    """Each rank stalls in other buckets, so a free-running hook would issue in another order."""
    grads, index = bucket.buffer(), bucket.index()
    if (index + me.rank) % 2:
        await at.to_thread(threading.Event().wait, 0.01)
    peak = grads.abs().max().view(1)
    scale = await at.dist.all_reduce(peak, dist.ReduceOp.MAX, me.group).then(Scale)
    assert await at.dist.all_gather_object(index, group=me.group) == [index] * me.size
    halves = [half / (scale.peak + 1) for half in grads.tensor_split(2)]
    first, second = (at.dist.all_reduce(half, group=me.group) for half in halves)
    await first
    again = second.then(lambda half: at.dist.broadcast(half, 0, me.group))
    return torch.cat([await first, await again]) * (scale.peak + 1) / me.size


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Linear(64, 64)
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))

    def forward(self, x):
        return self.layers(x).square().mean()


def models(me, hook, **options):
    torch.manual_seed(0)
    net = Net().to(me.device)
    options |= {"process_group": me.group, "bucket_cap_mb": 0.01, "find_unused_parameters": True}
    stock, ours = (DistributedDataParallel(each, **options) for each in (copy.deepcopy(net), net))
    ours.register_comm_hook(me, at.dist.comm_hook(hook))
    torch.manual_seed(me.rank)
    return stock, ours, torch.randn(8, 64).to(me.device)


def assert_same_gradients(stock, ours):
    pairs = zip(stock.module.layers.parameters(), ours.module.layers.parameters(), strict=True)
    for wanted, got in pairs:
        torch.testing.assert_close(got.grad, wanted.grad)


@check(DDP)
async def hooks_of_several_buckets_keep_one_order_while_the_loop_is_blocked(me):
    buckets = set()

    async def hook(me, bucket):
        buckets.add(bucket.index())
        return await several_rounds(me, bucket)

    stock, ours, x = models(me, hook)
    for _ in range(2):
        stock(x).backward()
        ours(x).backward()
    assert len(buckets) > 2
    assert_same_gradients(stock, ours)


@check(DDP)
async def a_hook_needs_no_loop(me):
    def train():
        stock, ours, x = models(me, several_rounds, gradient_as_bucket_view=True)
        stock(x).backward()
        ours(x).backward()
        assert_same_gradients(stock, ours)

    await at.to_thread(train)


@check(DDP)
async def an_earlier_object_collective_goes_on_during_backward(me):
    stock, ours, x = models(me, several_rounds)
    stock(x).backward()
    loss = ours(x)
    earlier = at.dist.all_gather_object(bytes(9000), group=me.group)
    loss.backward()
    assert await earlier == [bytes(9000)] * me.size
    assert_same_gradients(stock, ours)


@check(DDP)
async def the_last_bucket_may_be_skipped(me):
    stock, ours, x = models(me, several_rounds, skip_all_reduce_unused_params=True)
    stock(x).backward()
    ours(x).backward()
    assert_same_gradients(stock, ours)


@check(DDP)
async def a_hooks_mistakes_come_out_of_backward(me):
    outside = asyncio.get_running_loop().create_future()

    async def fails(me, bucket):
        await at.dist.all_reduce(bucket.buffer(), group=me.group)
        raise KeyError("no such codebook")

    async def returns_nothing(me, bucket):
        pass

    async def waits_for_the_blocked_loop(me, bucket):
        await outside

    mistakes = {
        fails: "no such codebook",
        returns_nothing: "returns the bucket's tensor",
        waits_for_the_blocked_loop: "different loop",
    }
    for hook, message in mistakes.items():
        _, ours, x = models(me, hook)
        with pytest.raises(RuntimeError, match=message):
            ours(x).backward()
        await at.dist.barrier(me.group)

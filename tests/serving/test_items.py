"""`pad`, `collate`, `cost`, `isolate`, `warm_up`, steps, and results of many kinds."""

import asyncio
import collections
import gc
import logging
import threading
import types
import weakref

import cloudpickle
import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotensor as at
from aiotensor._batching import calls as batching
from tests.serving.test_batching import each_kind, recording


def outcomes(calls):
    return asyncio.gather(*calls, return_exceptions=True)


def summing(kind=at.offload, max_size=8, **options):
    """A padded function that sums each row, and the shapes that it has seen."""
    shapes = []

    def total(x):
        shapes.append(tuple(x.shape))
        return x.flatten(1).sum(1)

    return at.batched(max_size, **{"pad": 0, **options})(kind(total)), shapes


@each_kind
async def test_unequal_lengths_share_a_batch_and_are_padded_at_the_end(kind):
    identity, seen = recording(kind, pad=-1)
    await asyncio.gather(*(identity(torch.arange(n)) for n in (2, 0, 9)))
    assert seen == [[[0, 1] + [-1] * 14, [-1] * 16, [*range(9)] + [-1] * 7]]


async def test_lengths_come_in_a_few_sizes():
    total, shapes = summing()
    for length in range(1, 129):
        assert await total(torch.ones(length)) == length
    assert sorted({width for _, width in shapes}) == [8, 16, 24, 32, 48, 64, 96, 128]


Pair = collections.namedtuple("Pair", "ids extra")


@pytest.mark.parametrize("make", [dict, collections.OrderedDict, collections.UserDict])
async def test_the_function_gets_the_items_structure(make):
    @at.batched(4, pad={"ids": 7, "pair": {0: 1.5}})
    def show(batch):
        assert (type(batch), type(batch["pair"]), batch["none"]) == (make, Pair, None)
        parts = batch["ids"], *batch["pair"], batch["label"], batch["fixed"]
        return [[part[row].tolist() for part in parts] for row in range(2)]

    def item(n):
        pair = Pair(numpy.ones(n, "float32"), torch.tensor(n))
        return make(ids=[n] * n, pair=pair, label=n, fixed=torch.ones(3), none=None)

    _, row = await asyncio.gather(show(item(1)), show(item(2)))
    assert row == [[2, 2] + [7] * 6, [1, 1] + [1.5] * 6, 2, 2, [1, 1, 1]]


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 7, 30, 900, 3000]), st.booleans()), max_size=24),
    st.sampled_from([torch.int64, torch.bfloat16, torch.complex64]),
    st.sampled_from([None, 64, 4096]),
)
def test_each_caller_gets_its_item_as_it_was_then_padding(plan, dtype, max_cost):
    shapes = []

    @at.batched(5, pad=3, max_cost=max_cost)
    @at.offload
    def identity(x):
        shapes.append(x.shape)
        return x

    async def caller(number, length, strided):
        item = (torch.arange(4 * length).view(4, length) + number).to(dtype).T
        item = (item if strided else item.contiguous()).conj()
        expected, call = item.clone(), identity(item)
        item.zero_()
        row = await call
        assert torch.equal(row[:length], expected) and (row[length:] == 3).all()

    async def main():
        await asyncio.gather(*(caller(n, *step) for n, step in enumerate(plan)))

    at.run(main())
    assert all(rows == 1 or rows * width <= (max_cost or 1e9) for rows, width, _ in shapes)


async def test_gradients_and_device_items_pass_through_padding(rig):
    total, _ = summing()
    xs = [torch.ones(n, requires_grad=True) for n in (2, 3)]
    first, second = await asyncio.gather(*map(total, xs))
    (first + 2 * second).backward()
    assert [x.grad.tolist() for x in xs] == [[1, 1], [2, 2, 2]]
    rows = await asyncio.gather(*(total(rig.tensor([1.0] * n)) for n in (2, 3)))
    assert [(row.item(), row.device) for row in rows] == [(2, rig.device), (3, rig.device)]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"ids": torch.ones(3)}, r"float32\[n\]\. Others have item\['ids'\]: int64\[n\]"),
        ({"ids": torch.ones(3, 2).long()}, r"int64\[n, 2\]"),
        ({"id": torch.ones(3).long()}, r"item\['id'\]"),
        ({"ids": "text"}, r"item\['ids'\] is a str"),
        ({"ids": [[1], [1, 2]]}, "makes no tensor"),
        ({}, "no tensor"),
    ],
)
async def test_an_item_that_cannot_be_padded_fails_alone(bad, cause):
    table, sizes = torch.nn.Embedding(5, 3), []

    @at.batched(8, pad=0)
    def embed(tokens):
        sizes.append(len(tokens["ids"]))
        return torch.einsum("bnd->b", table(tokens["ids"]))

    good = [{"ids": torch.ones(n).long()} for n in (2, 5)]
    calls = [embed(item) for item in (good[0], bad, good[1])]
    await asyncio.gather(calls[0], calls[2])
    with pytest.raises(Exception, match=cause):
        await calls[1]
    assert sizes[0] == 2


@pytest.mark.parametrize(("pad", "dtype"), [(-1, torch.uint8), (0.5, torch.int64), (2, torch.bool)])
async def test_a_pad_value_is_never_changed_to_fit(pad, dtype):
    total, _ = summing(pad=pad)
    with pytest.raises(ValueError, match="can't hold"):
        await total(torch.ones(3, dtype=dtype))


@pytest.mark.parametrize("warmed", [False, True])
async def test_rounding_up_passes_no_models_longest_length(warmed):
    widths = []

    @at.batched(4, pad=0)
    def limited(x):
        widths.append(x.shape[1])
        return (x + torch.zeros(77)[: x.shape[1]]).sum(1)

    if warmed:
        await limited.warm_up(torch.ones(77))
    rows = await outcomes(limited(torch.ones(n)) for n in (70, 77, 5, 72))
    assert rows == [70, 77, 5, 72]
    assert (max(widths) == 77) == warmed
    widths.clear()
    assert (await limited(torch.ones(65)), widths) == (65, [77])
    with pytest.raises(RuntimeError, match="size"):
        await limited(torch.ones(78))


async def test_like_lengths_go_together_and_none_starves():
    total, shapes = summing(max_size=4)
    lengths = [100, 3, 100, 3, 3, 100, 3, 100] + [3] * 40
    lengths[20] = 500
    assert await asyncio.gather(*(total(torch.ones(n)) for n in lengths)) == lengths
    assert shapes[:2] == [(4, 128), (4, 8)]
    assert shapes.index((4, 512)) <= 20 // 4


async def test_a_batch_is_split_by_length_where_padding_takes_time(monkeypatch):
    now, shapes = [0.0], []
    monkeypatch.setattr("aiotensor._batching.queue.monotonic", lambda: now[0])

    def timed(per_position):
        @at.batched(16, pad=0)
        def run(x):
            shapes.append(tuple(x.shape))
            now[0] += 0.004 + per_position * x.numel()
            return x.sum(1)

        return run

    for per_position, expected in (0, [(16, 128)]), (1e-4, [(15, 8), (1, 128)]):
        run = timed(per_position)
        for length in (8, 64) * 6:
            await run(torch.ones(length))
        shapes.clear()
        lengths = [3] * 15 + [100]
        assert await asyncio.gather(*(run(torch.ones(n)) for n in lengths)) == lengths
        assert shapes == expected


@each_kind
async def test_collate_takes_any_items_and_its_errors_are_isolated(kind):
    listed, seen = recording(kind, collate=list)
    await asyncio.gather(listed(torch.ones(1)), listed(torch.ones(2).long()), listed("a"))
    assert [len(batch) for batch in seen] == [3]
    numbers, seen = recording(kind, collate=lambda texts: torch.tensor([*map(int, texts)]))
    good, bad, other = await outcomes(map(numbers, "1x3"))
    assert (good, type(bad), other) == (1, ValueError, 3)


async def test_collate_runs_on_the_functions_thread_and_its_batch_goes_to_the_device(rig):
    threads = []

    def collate(items):
        threads.append(threading.get_ident())
        return {"x": torch.tensor(items)}

    @at.batched(4, collate=collate, device=rig.device)
    @at.offload
    def double(batch):
        assert (threads, batch["x"].device) == ([threading.get_ident()], rig.device)
        return batch["x"] * 2

    assert [row.item() for row in await asyncio.gather(double(1.0), double(2.0))] == [2, 4]


async def test_a_budget_counts_padding_and_an_item_over_it_runs_alone():
    texts, seen = recording(max_size=64, cost=len, max_cost=8)
    await asyncio.gather(*map(texts, ["aa", "b" * 20, "cc", "ddd", "ee", "ff", "gg"]))
    assert seen == [["aa", "cc", "ee", "ff"], ["b" * 20], ["ddd", "gg"]]
    total, shapes = summing(max_size=64, cost=lambda x: len(x) ** 2, max_cost=600)
    await asyncio.gather(*(total(torch.ones(9)) for _ in range(5)))
    assert shapes == [(2, 16), (2, 16), (1, 16)]
    good, bad = await outcomes(map(texts, ["a", 5]))
    assert (good, type(bad)) == ("a", TypeError)


@each_kind
async def test_without_isolation_an_error_fails_its_batch_in_one_run(kind):
    runs = []

    def invert(numbers):
        runs.append(len(numbers))
        return [1 / n for n in numbers]

    errors = await outcomes(map(at.batched(8, isolate=False)(kind(invert)), range(8)))
    assert ({type(error) for error in errors}, runs) == ({ZeroDivisionError}, [8])


async def test_unequal_shapes_and_arguments_log_their_remedies_once(caplog):
    identity, _ = recording()
    await asyncio.gather(identity(torch.ones(1)), identity(torch.ones(1).long()), identity("a"))
    assert not caplog.records
    for _ in range(2):
        await asyncio.gather(*(identity(torch.ones(n)) for n in range(1, 4)))
        await asyncio.gather(*(identity("a", temperature=n) for n in range(4)))
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2
    assert "pad=" in caplog.messages[0] and "part of the item" in caplog.messages[1]


async def test_warm_up_runs_each_size_once_on_the_thread_that_will_serve(local):
    seen = []

    class Model:
        @at.batched(3, pad=0)
        @at.offload
        def run(self, pair, scale=1):
            seen.append((self, *pair[0].shape, pair[1].shape[1], scale))
            return pair[0].sum(1)

    model, short, long = Model(), torch.ones(3), torch.ones(16)
    await model.run.warm_up((short, long), (long, short), (long, torch.ones(4)), scale=2)
    sizes = [(n, *widths) for n in (1, 2, 3) for widths in ((8, 16), (16, 8), (16, 16))]
    assert sorted(each[1:4] for each in seen) == [
        each for each in sorted(sizes) if each != (1, 16, 16)
    ]
    assert {(each[0], each[4]) for each in seen} == {(model, 2)}
    await Model.run.warm_up(model, (short, short))
    with pytest.raises(IndexError):
        await model.run.warm_up((short,))

    threads = at.batched(2)(at.offload(lambda xs: seen.append(threading.get_ident()) or xs))
    await threads.warm_up(1)
    service = at.Service()
    service.expose(threads, name="threads")
    await at.rpc_call(await local(service), "threads", 1)
    assert len(set(seen[-3:])) == 1


class Adder:
    @at.batched(4, pad=0)
    def add(self, x):
        return x.sum(1)


async def test_a_method_compares_and_pickles_as_one_and_keeps_no_object_alive():
    adder = Adder()
    assert adder.add == adder.add != Adder().add and len({adder.add, adder.add}) == 1
    assert await cloudpickle.loads(cloudpickle.dumps(adder.add))(torch.ones(3)) == 3
    assert await adder.add(torch.ones(2)) == 2
    used = torch.no_grad()(at.batched(2)(lambda items: items))
    await used.warm_up(1)
    await cloudpickle.loads(cloudpickle.dumps(used)).warm_up(1)
    gone = weakref.ref(adder)
    del adder
    await asyncio.sleep(0.01)
    gc.collect()
    assert gone() is None and [*Adder.add._queues.idle] == [0]


@pytest.mark.parametrize("how", ["local", "wait_for", "rpc"])
async def test_steps_merge_and_newcomers_join(local, monkeypatch, how):
    monkeypatch.setattr(batching.Returns, "_LONGEST", 0.5 if how == "rpc" else 1e-3)
    monkeypatch.setattr(batching.Returns, "_SHARE", 1e4)
    sizes, tasks, loop = [], [], asyncio.get_running_loop()

    @at.batched(16)
    @at.offload
    def step(numbers):
        sizes.append(len(numbers))
        if len(sizes) < 6:  # A newcomer arrives while each of the first batches runs.
            asyncio.run_coroutine_threadsafe(join(), loop).result(30)
        return numbers

    peer = await local(step)
    call = {
        "local": step,
        "wait_for": lambda n: asyncio.wait_for(asyncio.ensure_future(asyncio.shield(step(n))), 30),
        "rpc": lambda n: at.rpc_call(peer, step, n),
    }[how]

    async def decode():
        while len(sizes) < 10:
            await call(1)

    async def join():
        tasks.append(asyncio.create_task(decode()))
        while not at.stats()["batch_queue"]:
            await asyncio.sleep(0)

    await decode()
    await asyncio.gather(*tasks)
    assert sizes[:10] == [1, 2, 3, 4, 5, 6, 6, 6, 6, 6]


async def test_a_priority_call_starts_next_and_connections_take_turns(local):
    gate, seen = threading.Event(), []

    @at.batched(4)
    @at.offload
    def run(items):
        assert gate.wait(30)
        seen.append(items)
        return items

    flooder = await local(run)
    async with at.connect(flooder.server.address) as other:
        calls = [at.rpc_call(flooder, run, n) for n in range(200)]
        await flooder.ping()
        calls += [at.rpc_call(other, run, "fair")]
        calls += [at.rpc_call(other.with_options(priority=1), run, "first")]
        await other.ping()
        await asyncio.sleep(0.02)
        gate.set()
        await asyncio.gather(*calls)
    assert seen[1] == ["first"] and "fair" in seen[4]
    assert [n for batch in seen for n in batch if type(n) is int] == list(range(200))


async def test_only_batches_that_ran_are_counted():
    gate = threading.Event()
    run = at.offload(lambda items: gate.wait(30) and items)
    batched, before = at.batched(2)(run), at.stats()
    busy, calls = run(0), [batched(n) for n in range(4)]
    await asyncio.sleep(0.02)
    for call in calls[:3]:
        call.cancel()
    gate.set()
    await asyncio.gather(busy, calls[3])
    assert [at.stats()[name] - before[name] for name in ("batches", "batched_calls")] == [1, 1]


class Box:
    def __init__(self, x, label):
        self.x, self.label = x, label


torch.utils._pytree.register_pytree_node(
    Box, lambda box: ([box.x], box.label), lambda xs, label: Box(*xs, label)
)


async def second_row(make):
    """The second of three callers' rows of `make(batch)`."""
    return (await asyncio.gather(*map(at.batched(3)(make), torch.arange(3.0))))[1]


async def test_rows_come_from_any_mapping_sequence_or_pytree():
    for make in collections.deque, collections.UserList, lambda x: tuple(x.tolist()):
        assert await second_row(make) == 1
    assert await second_row(lambda x: range(3)) == 1
    for kind in types.MappingProxyType, collections.UserDict, collections.ChainMap:
        row = await second_row(lambda x, kind=kind: kind({"x": x}))
        assert (type(row), dict(row)) == (kind, {"x": 1})
    box = await second_row(lambda x: Box({"y": x}, "kept"))
    assert (type(box), box.x, box.label) == (Box, {"y": 1}, "kept")


async def test_rows_of_pandas_and_tensordict():
    pandas, tensordict = pytest.importorskip("pandas"), pytest.importorskip("tensordict")
    assert await second_row(lambda x: pandas.Series([*"abc"], index=[1, 2, 0])) == "b"
    row = await second_row(lambda x: pandas.DataFrame({"n": [0, 2**60 + 1, 0], "x": x.numpy()}))
    assert row.to_dict() == {"n": 2**60 + 1, "x": 1}
    row = await second_row(lambda x: tensordict.TensorDict({"a": {"b": x}}, [3]))
    assert (row.batch_size, row["a", "b"], row["a", "b"].untyped_storage().nbytes()) == ((), 1, 4)
    assert (await second_row(lambda x: tensordict.TensorDict({"a": x})))["a"] == 1


async def test_rows_of_transformers_outputs_keep_a_cache_that_works():
    transformers = pytest.importorskip("transformers")
    shape = {"n_layer": 2, "n_head": 2, "n_embd": 8, "vocab_size": 20}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape)).eval()
    ids = torch.randint(20, (2, 6))
    with torch.no_grad():
        forward = at.batched(2)(lambda x: model(x, output_hidden_states=True))
        _, row = await asyncio.gather(*map(forward, ids[:, :5]))
        [name] = row.keys() - {"logits", "hidden_states"}
        later = model(ids[1:, 5:], **{name: row[name]}).logits[0]
        torch.testing.assert_close(torch.cat([row.logits, later]), model(ids).logits[1])
    assert [each.shape for each in row.hidden_states] == [(5, 8)] * 3

    encodings = [pytest.importorskip("tokenizers").Encoding() for _ in range(2)]

    @at.batched(2, pad=0)
    def encoded(tokens):
        assert type(tokens) is transformers.BatchEncoding
        return transformers.BatchEncoding(dict(tokens), encoding=encodings)

    items = [transformers.BatchEncoding({"input_ids": [n] * n}) for n in (1, 2)]
    _, row = await asyncio.gather(*map(encoded, items))
    assert (row.input_ids[:3].tolist(), row.encodings) == ([2, 2, 0], encodings[1:])


def test_mistakes():
    for options, cause in [
        ({"pad": "0"}, "number"),
        ({"pad": 0, "collate": list}, "one of them"),
        ({"cost": len}, "together"),
        ({"max_cost": 5}, "together"),
        ({"cost": len, "max_cost": 0}, "above 0"),
        ({"collate": 1}, "function"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            at.batched(2, **options)


async def test_a_lazily_negated_item_is_copied_by_its_value():
    identity, _ = recording()
    for item in torch.tensor([2.0]), torch.tensor([1 + 2j]).conj().imag:
        assert await identity(item) == item


async def test_a_function_whose_rows_move_to_a_device(sim_devices, at_runtime):
    sim_devices.auto = True
    either = at.batched(4)(lambda xs: xs if xs[0] < 0 else sim_devices.tensor(xs))
    for _ in range(2):
        call = either(-1)
        assert (await call.then(abs), await call.ordered(), call.devices) == (1, -1, ())
    with sim_devices.use(sim_devices.stream()):
        [row] = await asyncio.gather(either(2))
        sim_devices.auto = False
        doubled = row * 2
        del row  # Freed while this stream still reads it, which the simulation would report.
        await asyncio.sleep(0.01)
        assert doubled.item() == 4


async def test_a_tuple_for_each_caller_is_refused_and_not_mixed_up():
    pairs = at.batched(8)(lambda xs: tuple((x, x + 1) for x in xs))
    assert {type(row).__name__ for row in await outcomes(map(pairs, (1, 10)))} == {"BadResult"}


async def test_a_tokenizers_batch_of_one_is_one_sentence():
    encoding = pytest.importorskip("transformers").BatchEncoding
    ids = at.batched(4, pad=0)(lambda tokens: tokens.input_ids)
    one, several = await outcomes(ids(encoding({"input_ids": torch.ones(n, 3)})) for n in (1, 2))
    assert one.tolist() == [1] * 3 + [0] * 5 and "has several" in str(several)


@pytest.mark.parametrize("pad", [0, None])
async def test_an_item_that_is_too_large_alone_lowers_no_size_for_the_rest(pad):
    sizes = []

    @at.batched(16, pad=pad, collate=None if pad == 0 else list)
    def run(xs):
        if max(map(len, xs)) > 1000:
            raise torch.OutOfMemoryError("no room")
        sizes.append(len(xs))
        return [0] * len(xs)

    await outcomes(run(torch.ones(n)) for n in (5000, 3))
    await asyncio.gather(*(run(torch.ones(3)) for _ in range(16)))
    assert sizes == [1, 16]


async def test_warm_up_under_other_decorators_and_with_collate():
    seen = []

    class Model:
        @torch.no_grad()
        @at.batched(1, collate=list)
        def decorated(self, items):
            seen.extend(items)
            return items

        @at.batched(1)
        def plain(self, items):
            return items

    model = Model()
    await model.decorated.warm_up(model, "a", "bb")
    assert sorted(seen) == ["a", "bb"]
    with pytest.raises(TypeError, match="needs `self`"):
        await model.decorated.warm_up("a")
    assert await weakref.WeakMethod(model.plain)()(1) == 1


@pytest.mark.parametrize("run", [asyncio.run, at.run])
def test_a_loop_that_ends_with_calls_queued_keeps_no_object(run):
    class Slow:
        @at.batched(2)
        async def run(self, items):
            await asyncio.sleep(0 if items[0] == 0 else 30)
            return items

    async def abandon(slow):
        calls = [slow.run(n) for n in range(40)]
        await calls[0]

    gone = weakref.ref(slow := Slow())
    run(abandon(slow))
    del slow
    gc.collect()
    assert gone() is None


async def test_a_function_never_overlaps_itself_when_a_service_takes_it_over(local):
    running, threads = threading.Lock(), []

    @at.batched(1)
    @at.offload
    def run(items, kind=None):
        assert running.acquire(blocking=False)
        threads.append(threading.get_ident())
        threading.Event().wait(0.001)
        running.release()
        return items

    async def local_calls():
        while len(threads) < 30:
            await run(1)

    peer = await local(run, other := at.offload(gc.isenabled))
    await at.rpc_call(peer, other)
    callers = asyncio.gather(local_calls(), local_calls())
    await run(1)
    await at.rpc_call(peer, run, 1, kind="remote")
    await callers
    assert threads[-1] != threads[0]

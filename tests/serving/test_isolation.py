"""A batch runs on its inputs as they arrived, and an error stays with the callers that cause it."""

import asyncio
import dataclasses
import io
import threading

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotensor as at
from tests.serving.test_batching import each_kind


async def outcomes(calls):
    return await asyncio.gather(*calls, return_exceptions=True)


@dataclasses.dataclass
class Record:
    values: list


class Session:
    def __init__(self, values):
        self.values = values


ITEMS = {
    "tensor": (lambda n: torch.tensor([n]), lambda item: item),
    "large tensor": (lambda n: torch.full((300_000,), n), lambda item: item),
    "array": (lambda n: numpy.array([n]), lambda item: item),
    "large array": (lambda n: numpy.full(300_000, n), lambda item: item),
    "list": (lambda n: [n], lambda item: item),
    "bytes": (lambda n: bytearray([n]), lambda item: item),
    "nested": (lambda n: {"a": (torch.tensor([n]),)}, lambda item: item["a"][0]),
}
OBJECTS = {
    "record": (lambda n: Record([n]), lambda item: item.values),
    "object": (lambda n: Session(torch.tensor([n])), lambda item: item.values),
    "object with an array": (lambda n: Session(numpy.array([n])), lambda item: item.values),
    "file": (lambda n: io.BytesIO(bytes([n])), lambda item: item.getbuffer()),
}


def doubling(kind, values_of, max_size=8, max_wait=0):
    """Doubles its items in place, and then refuses a 6."""

    def double(items):
        for item in items:
            values_of(item)[0] *= 2
        results = [int(values_of(item)[0]) for item in items]
        if 6 in results:
            raise ValueError("three")
        return results

    return at.batched(max_size, max_wait)(kind(double))


@each_kind
@pytest.mark.parametrize("form", ITEMS)
async def test_a_reused_item_is_captured_at_each_call(kind, form):
    make, values_of = ITEMS[form]
    double, item, calls = doubling(kind, values_of), make(0), []
    for number in 0, 1, 2:
        values_of(item)[0] = number
        calls.append(double(item))
    values_of(item)[0] = 9
    assert await asyncio.gather(*calls) == [0, 2, 4]


@each_kind
@pytest.mark.parametrize("form", ITEMS)
async def test_a_retry_sees_data_as_it_arrived(kind, form):
    make, values_of = ITEMS[form]
    rows = await outcomes(map(doubling(kind, values_of), map(make, range(8))))
    assert type(rows.pop(3)) is ValueError
    assert rows == [0, 2, 4, 8, 10, 12, 14]


@pytest.mark.parametrize("form", OBJECTS)
async def test_an_object_that_a_failed_run_changed_is_not_run_again(form):
    make, values_of = OBJECTS[form]
    items = list(map(make, range(1, 5)))
    rows = await outcomes(map(doubling(lambda fn: fn, values_of), items))
    assert {type(row) for row in rows} == {ValueError}
    assert [values_of(item)[0] for item in items] == [2, 4, 6, 8]


@pytest.mark.parametrize("form", OBJECTS)
async def test_an_object_is_passed_as_it_is_and_retried_if_it_is_unchanged(form):
    make, values_of = OBJECTS[form]

    @at.batched(8)
    def invert(items):
        assert all(any(item is each for each in passed) for item in items)
        return [1 / int(values_of(item)[0]) for item in items]

    passed = list(map(make, (2, 0, 4)))
    first, bad, last = await outcomes(map(invert, passed))
    assert (first, type(bad), last) == (0.5, ZeroDivisionError, 0.25)


async def test_by_rpc_a_retry_sees_records_as_they_arrived(local):
    service = at.Service()
    service.expose(doubling(at.offload, lambda item: item.values, 4, 60), name="double")
    peer = await local(service, allow=[Record])
    rows = await outcomes(at.rpc_call(peer, "double", Record([n])) for n in range(1, 5))
    assert (rows[:2], type(rows[2]), rows[3]) == ([2, 4], ValueError, 8)


@pytest.mark.parametrize("options", [lambda by: {"by": [by]}, lambda by: Record([by])])
async def test_other_arguments_are_captured_and_restored(options):
    def values_of(given):
        return given["by"] if isinstance(given, dict) else given.values

    @at.batched(8)
    def divide(numbers, given):
        by = values_of(given).pop()
        return [by / number for number in numbers]

    given = options(8)
    calls = [divide(number, given) for number in (1, 0, 2)]
    values_of(given)[0] = 100
    first, bad, last = await outcomes(calls)
    assert (first, type(bad), last) == (8, ZeroDivisionError, 4)


@pytest.mark.parametrize("make", [torch.zeros, numpy.zeros])
async def test_a_borrowed_argument_that_changes_is_refused(make):
    scale, calls = make(1), []
    times = at.batched(8)(lambda numbers, by: [float(by[0]) * n for n in numbers])
    for value in 1, 2:
        scale[0] = value
        calls.append(times(10, scale))
    stale, current = await outcomes(calls)
    assert "changed before its batch ran" in str(stale)
    assert current == 20


async def test_a_record_that_changes_before_its_batch_is_refused():
    first = at.batched(8)(lambda records: [record.values[0] for record in records])
    record = Record([1])
    call = first(record)
    record.values[0] = 2
    with pytest.raises(at.AiotensorError, match="Record that was passed"):
        await call


@pytest.mark.parametrize("error", [ConnectionError, RuntimeError, torch.OutOfMemoryError])
async def test_an_error_that_is_no_items_fault_costs_a_few_runs(error):
    runs = []

    @at.batched(64)
    def down(items):
        runs.append(len(items))
        raise error("the store is down")

    assert {type(row) for row in await outcomes(map(down, range(64)))} == {error}
    assert len(runs) < 10


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(st.booleans(), min_size=1, max_size=64))
def test_any_number_of_bad_values_harms_no_good_one(goods):
    @at.batched(64)
    def check(items):
        if not all(items):
            raise ValueError("bad")
        return items

    async def main():
        return await outcomes(map(check, goods))

    assert [row is True for row in at.run(main())] == goods


async def test_running_out_of_memory_lowers_the_size_for_a_while(caplog, monkeypatch):
    runs = []

    @at.batched(64)
    @at.offload
    def fits_32(items):
        runs.append(len(items))
        if len(items) > 32:
            raise torch.OutOfMemoryError("no room")
        return items

    for _ in range(2):
        assert await asyncio.gather(*map(fits_32, range(64))) == list(range(64))
    assert runs == [64, 32, 32, 32, 32]
    assert caplog.text.count("at most 32 items") == 1
    monkeypatch.setattr("aiotensor._batching.calls.monotonic", lambda: float("inf"))
    await asyncio.gather(*map(fits_32, range(64)))
    assert runs[5] == 64


async def test_a_fault_that_torch_reports_is_a_device_error_and_is_not_retried(sim_devices):
    runs = []

    def faults(items):
        runs.append(sim_devices.tensor([1.0]))
        sim_devices.fault()
        raise RuntimeError("device-side assert triggered")

    errors = await outcomes(map(at.batched(8)(faults), range(8)))
    assert ({type(error) for error in errors}, len(runs)) == ({at.DeviceError}, 1)


async def test_by_rpc_an_object_that_a_failed_run_changed_is_not_run_again(local):
    service = at.Service()
    service.expose(doubling(at.offload, lambda item: item.values, 4, 60), name="double")
    peer = await local(service, allow=[Session])
    rows = await outcomes(at.rpc_call(peer, "double", Session([n])) for n in range(1, 5))
    assert {type(row) for row in rows} == {ValueError}


async def test_neither_an_opaque_item_nor_a_large_argument_keeps_others_from_a_retry():
    tokenizer = Session({str(n): n for n in range(100_000)})
    first = at.batched(8)(lambda items, _: [item.values[0] for item in items])
    items = Session(n for n in ()), Session([1]), Session([2])
    bad, *good = await outcomes(first(item, tokenizer) for item in items)
    assert (type(bad), good) == (TypeError, [1, 2])


async def test_a_flood_of_bad_items_harms_no_other_client():
    @at.batched(64, max_wait=60)
    def sample(weights):
        return torch.multinomial(weights, 1)

    async def client(count, weight):
        return await outcomes(sample(torch.tensor([weight])) for _ in range(count))

    *_, good, _ = await asyncio.gather(client(31, -1.0), client(2, 1.0), client(31, -1.0))
    assert [row.item() for row in good] == [0, 0]


async def test_a_cancellation_neither_reorders_batches_nor_repeats_a_wrappers_writes():
    seen, go = [], threading.Event()

    @at.offload
    def run(items):
        assert go.wait(30)
        seen.extend(items)
        return items

    async def doubled(items):
        for item in items:
            item.values *= 2
        return [item.values for item in await run(items)]

    for batched, make in (at.batched(2)(run), int), (at.batched(2)(doubled), Session):
        busy = run([])
        calls = [batched(make(number)) for number in range(1, 7)]
        await asyncio.sleep(0.02)
        calls.pop(1).cancel()
        go.set()
        rows, _ = await asyncio.gather(asyncio.gather(*calls), busy)
        go.clear()
        assert rows == [n * (1 if make is int else 2) for n in (1, 3, 4, 5, 6)]
    assert seen[:5] == [1, 3, 4, 5, 6]


async def test_a_batch_that_starts_over_still_runs_before_those_queued_behind_it():
    seen, gates = [], [threading.Event(), threading.Event()]

    @at.offload
    def run(items):
        if isinstance(items, threading.Event):
            return items.wait(30)
        seen.extend(items)
        return items

    batched, calls = at.batched(2)(run), []
    for gate, numbers in zip(gates, ([1, 2], [3, 4]), strict=True):
        calls += [run(gate), *map(batched, numbers)]
        await asyncio.sleep(0.02)
    calls.pop(2).cancel()
    for gate in gates:  # The first batch is back in the thread's queue before the second's turn.
        gate.set()
        await asyncio.sleep(0.05)
    await asyncio.gather(*calls)
    assert seen == [1, 3, 4]

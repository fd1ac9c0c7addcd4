"""`rpc_all`, and the memory that its callees share."""

import asyncio
import os
import time

import numpy as np
import pytest
import torch

import aiotensor as at
from aiotensor._buffers import memory
from aiotensor._rpc import fan_out_memory
from tests.handles import served
from tests.handles.served import Log, echo, keep, until

pytestmark = pytest.mark.asyncio(loop_scope="module")
N = 1 << 19


def index():
    return int(os.environ["AIOTENSOR_WORKER"])


async def test_results_come_in_order_from_any_collection_of_targets(pool):
    async def slowest_first():
        await asyncio.sleep(0.02 * (2 - index()))
        return index()

    assert await at.rpc_all(pool, slowest_first) == [0, 1, 2]
    assert await at.rpc_all(reversed(list(pool)), index) == [2, 1, 0]
    assert await at.rpc_all([], index) == []
    errors = await at.rpc_all(pool, ValueError.__call__, "a result")
    assert [type(error) for error in errors] == [ValueError] * 3
    logs = [await at.remote(worker, Log) for worker in pool]
    assert await at.rpc_all(logs, Log.pid) == [worker.pid for worker in pool]
    for mistake in pool[0], "pool", [pool[0], "pool"]:
        with pytest.raises(TypeError, match="not to a"):
            await at.rpc_all(mistake, index)


async def test_failures_come_together_once_all_have_ended_and_say_whose_they_are(pool):
    async def fail():
        if index() != 1:
            raise KeyError(index())
        await asyncio.sleep(0.05)
        keep("ended")

    with pytest.raises(ExceptionGroup, match=r"2 of 3: worker 0 .*, worker 2") as caught:
        await at.rpc_all(pool, fail)
    assert await at.rpc_call(pool[1], served.fetch) == "ended"
    for error in caught.value.exceptions:
        assert type(error) is KeyError and f"worker {error.args[0]}" in error.__notes__[-1]
    with pytest.raises(ExceptionGroup, match="3 of 3") as caught:
        await at.rpc_all(pool.with_options(timeout=0.01), asyncio.sleep, 30)
    assert caught.group_contains(at.DeadlineExceeded)


async def test_cancelling_it_cancels_every_call(pool):
    everywhere = at.rpc_all(pool, asyncio.sleep, 30)
    assert [worker.load for worker in pool] == [1] * 3
    everywhere.cancel()
    await until(lambda: not any(worker.load for worker in pool))


class Counted:
    encoded = 0

    def __reduce__(self):
        Counted.encoded += 1
        return int, (Counted.encoded,)


def weights(value):
    sizes = [N, N, N // 2, N // 20, N // 100, 3]
    return {
        "t": torch.full((2, N), value).T,
        **{n: torch.full((s,), value) for n, s in enumerate(sizes)},
    }


def values_in(tensors=None):
    tensors = tensors or served.fetch()
    return {float(f(tensor.numpy())) for tensor in tensors.values() for f in (np.min, np.max)}


async def warm(pool):
    for worker in pool:
        worker._only.loans.writes = False
    for _ in range(2):
        await at.rpc_all(pool, values_in, weights(0.0))
    assert all(worker._only.loans.maps for worker in pool)


def sent():
    return at.stats()["socket_bytes"] + at.stats()["shared_memory_bytes"]


async def test_arguments_are_captured_once_and_at_the_call(pool):
    assert await at.rpc_all(pool, echo, Counted()) == [Counted.encoded] * 3 == [1] * 3
    await warm(pool)
    before, tensors, calls = sent(), weights(0.0), []
    for _ in range(4):
        calls.append(at.rpc_all(pool, values_in, tensors))
        for tensor in tensors.values():
            tensor += 1
    assert await asyncio.gather(*calls) == [[{n}] * 3 for n in range(4)]
    assert sent() - before < 4 * N * 4  # Much less than any call's tensors.


async def test_what_arrives_is_each_callees_alone(pool):
    def scribble(tensors):
        for tensor in tensors.values():
            tensor += index()
        time.sleep(0.02)
        return values_in(tensors)

    await warm(pool)
    await at.rpc_call(pool[0], keep, None)
    await at.rpc_all(pool, lambda tensors: index() or keep(tensors), weights(5.0))
    for value in 1.0, 2.0, 3.0:
        assert await at.rpc_all(pool, scribble, weights(value)) == [{value + n} for n in range(3)]
        assert await at.rpc_all(pool, values_in, weights(value)) == [{value}] * 3
    assert await at.rpc_call(pool[0], values_in) == {5.0}
    assert pool[1]._only.loans.writes


def fork_a_reader(tensors):
    go, answer = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        os.read(go[0], 1)
        os.write(answer[1], bytes([int(tensors[0].numpy()[-1])]))
        os._exit(0)
    keep((pid, go, answer))


def ask_the_reader():
    pid, go, answer = served.fetch()
    os.write(go[1], b"!")
    seen = os.read(answer[0], 1)[0]
    os.waitpid(pid, 0)
    for descriptor in (*go, *answer):
        os.close(descriptor)
    return seen


async def test_a_callees_forked_child_never_sees_later_arguments(pool):
    await warm(pool)
    await at.rpc_all(pool, fork_a_reader, weights(7.0))
    for _ in range(8):
        await asyncio.gather(*(worker.ping() for worker in pool))
        await at.rpc_all(pool, values_in, weights(9.0))
    assert await at.rpc_all(pool, ask_the_reader) == [7] * 3


async def test_segments_are_reused_and_then_freed(pool, monkeypatch):
    alive = fan_out_memory.Segment.alive
    await warm(pool)
    for _ in range(10):
        await asyncio.gather(*(worker.ping() for worker in pool))
        await at.rpc_all(pool, values_in, weights(1.0))
    assert 0 < len(alive) < 10
    await asyncio.gather(*(worker.ping() for worker in pool))
    monkeypatch.setattr(memory, "IDLE", 0.01)
    fan_out_memory._spares_of(asyncio.get_running_loop())._sweep()
    await until(lambda: not alive)


async def test_a_kept_tensor_keeps_at_most_32_times_its_size():
    from aiotensor._codec import Part
    from aiotensor._rpc.captured import _groups

    sizes = [5 << 20] * 70 + [200_000] * 70 + [1000] * 70
    groups = _groups([Part(None, size) for size in sizes])
    assert sum(map(len, groups)) >= 135
    for group in groups:
        assert memory.size_class(sum(sizes[i] for i in group)) <= 32 * min(sizes[i] for i in group)


async def test_callees_that_cannot_map_get_copies(pool):
    async with at.serve(pool[0]) as server, at.connect(server.address) as peer:
        tensors = weights(4.0)
        everywhere = at.rpc_all([peer, pool[1], peer], "echo", tensors)
        tensors[0].zero_()
        assert list(map(values_in, await everywhere)) == [{4.0}] * 3

"""Dead and silent ranks, subgroups, bad arguments, and random programs, on Gloo."""

import asyncio
import mmap
import os
import re
import signal
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import aiotensor as at
from aiotensor._futures import work
from tests.dist import ranks

WAITS = {
    "all_reduce": lambda group: at.dist.all_reduce(torch.ones(1), group=group),
    "reduce_scatter": lambda group: at.dist.reduce_scatter(
        torch.ones(1), [torch.ones(1)] * 2, group=group
    ),
    "all_to_all": lambda group: at.dist.all_to_all([torch.ones(1)] * 2, [torch.ones(1)] * 2, group),
    "recv": lambda group: at.dist.recv(torch.ones(1), 1, group),
    "broadcast_object": lambda group: at.dist.broadcast_object(None, 1, group=group),
    "wrap": lambda group: at.wrap(dist.all_reduce(torch.ones(1), group=group, async_op=True)),
    "wrap recv": lambda group: at.wrap(dist.irecv(torch.ones(1), 1, group)),
}


async def lose_rank_one(rank, size, signals, dies):
    groups = {
        name: dist.new_group(timeout=timedelta(seconds=20 if dies else 1.5)) for name in WAITS
    }
    if rank == 1:
        await ranks.signalled(signals, "waiting" if dies else "failed")
        os.kill(os.getpid(), signal.SIGKILL)
    started = [start(groups[name]) for name, start in WAITS.items()]
    started.append(at.dist.barrier(groups["broadcast_object"]))  # Queued behind a failure.
    signals.set("waiting", "")
    errors = await asyncio.gather(*started, return_exceptions=True)
    signals.set("failed", "")
    return errors


@pytest.mark.parametrize(("dies", "cause"), [(True, "by peer"), (False, "Timed out|timeout")])
def test_a_dead_or_silent_rank_is_an_error_with_its_cause(dies, cause):
    errors, _ = ranks.in_group(partial(lose_rank_one, dies=dies), 2)
    *direct, queued = errors
    assert isinstance(queued, RuntimeError)
    for name, error in zip(WAITS, direct, strict=True):
        assert isinstance(error, RuntimeError) and re.search(cause, str(error)), name
        assert name.startswith("wrap") or error.__notes__ == [f"in aiotensor.dist.{name}"]


async def leave_waiting(rank, size, signals):
    """Rank 1 stays connected and silent, so only rank 0's own exit can end these waits."""
    groups = {name: dist.new_group() for name in WAITS if not name.startswith("wrap")}
    if rank == 1:
        return await ranks.signalled(signals, "ended")
    started = [WAITS[name](groups.get(name)) for name in WAITS]
    await asyncio.sleep(0.05)
    assert not any(future.done() for future in started)
    work._end_waits()
    errors = await asyncio.wait_for(asyncio.gather(*started, return_exceptions=True), 5)
    signals.set("ended", "")
    return [isinstance(error, RuntimeError) for error in errors]


def test_waits_are_ended_before_the_interpreter_shuts_down():
    assert ranks.in_group(leave_waiting, 2) == [[True] * len(WAITS), None]


async def subgroup(rank, size, signals):
    group = dist.new_group([1, 3])
    if rank not in (1, 3):
        with pytest.warns(UserWarning, match="group"):
            assert (await at.dist.all_reduce(torch.ones(1), group=group)).item() == 1
        with pytest.warns(UserWarning, match="group"):
            return await at.dist.broadcast_object("x", 3, group=group)
    results = [
        await at.dist.broadcast_object(rank, 3, group=group),
        await at.dist.gather_object(rank, 3, group=group),
        await at.dist.scatter_object(["a", "b"], 3, group=group),
        (await at.dist.broadcast(torch.tensor(rank), group=group, group_src=1)).item(),
    ]
    if rank == 1:
        await at.dist.send(torch.tensor(5), 3, group)
    else:
        results.append((await at.dist.recv(torch.tensor(0), group=group)).item())
    return results


async def subgroup_beside_a_held_world(rank, size, signals):
    if rank in (1, 3):
        world = at.dist.all_gather_object(rank)
    result = await subgroup(rank, size, signals)
    signals.set(f"done {rank}", "")
    if rank not in (1, 3):
        await ranks.signalled(signals, "done 1", "done 3")
        world = at.dist.all_gather_object(rank)
    assert await world == [0, 1, 2, 3]
    return result


def test_a_subgroup_takes_global_ranks_and_has_its_own_queue():
    outcomes = ranks.in_group(subgroup_beside_a_held_world, 4)
    assert outcomes == [None, [3, None, "a", 3], None, [3, [1, 3], "b", 3, 5]]


async def keep_one_tensor(rank, size, signals):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    def tensors():
        return [torch.full(((1 << 20) + n if n % 2 else 9000 + n,), n) for n in range(16)]

    got = await at.dist.broadcast_object(None if rank else tensors(), 0)
    before, kept = resident(), got[6:9]
    got.clear()
    freed = before - resident()
    assert all(map(torch.equal, kept, tensors()[6:9]))
    return freed


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_kept_tensor_is_intact_and_does_not_keep_the_rest():
    assert ranks.in_group(keep_one_tensor, 2)[1] > 50 << 20  # Seven tensors of 8 MiB


async def ring(rank, size, signals):
    """More transfers wait at once than any pool has threads."""
    received = [at.dist.recv(torch.zeros(1), (rank - 1) % size, tag=tag) for tag in range(80)]
    for tag in reversed(range(80)):
        await at.dist.send(torch.tensor([tag + 0.0]), (rank + 1) % size, tag=tag)
        assert (await received[tag]).item() == tag


def test_waiting_transfers_never_starve_each_other():
    assert ranks.in_group(ring, 3) == [None] * 3


async def mistakes(rank, size, signals):
    x = torch.ones(1)
    for kind, message, call in [
        (TypeError, "broadcast_object", lambda: at.dist.broadcast("2023", 0)),
        (TypeError, "process group", lambda: at.dist.all_reduce(x, group="world")),
        (ValueError, "no rank 2", lambda: at.dist.send(x, 2)),
        (ValueError, "itself", lambda: at.dist.recv(x, rank)),
        (ValueError, "no rank -1", lambda: at.dist.broadcast_object(x, -1)),
        (ValueError, "one for each rank", lambda: at.dist.all_to_all([x], [x])),
        (RuntimeError, "output", lambda: at.dist.all_gather([x], x)),
    ]:
        with pytest.raises(kind, match=message):
            await call()
    return (await at.dist.all_reduce(x)).item()


def test_bad_arguments_name_their_cause_and_leave_the_queue_free():
    assert ranks.in_group(mistakes, 2) == [2, 2]


def test_a_hook_must_be_async():
    with pytest.raises(TypeError, match="async def"):
        at.dist.comm_hook(lambda state, bucket: None)


def random_programs(rank, size, signals):
    """Every rank draws the same programs, and awaits at places of its own."""
    sizes = st.sampled_from([0, 1, 1990, 2010, 2030, 16_385, 70_000])
    step = st.tuples(
        st.sampled_from(["broadcast", "all_gather", "gather", "scatter", "tensor"]),
        st.integers(0, size - 1),
        st.lists(sizes, min_size=size, max_size=size),
        st.sets(st.integers(0, size - 1)),
    )

    async def run(program):
        started, wanted = [], []
        for n, (kind, root, lengths, pausing) in enumerate(program):
            values = [bytes([n + r]) * length for r, length in enumerate(lengths)]
            if kind == "tensor":
                future = at.dist.all_reduce(torch.tensor([n])).then(torch.Tensor.item)
                expected = n * size
            elif kind == "broadcast":
                future, expected = at.dist.broadcast_object(values[rank], root), values[root]
            elif kind == "all_gather":
                future, expected = at.dist.all_gather_object(values[rank]), values
            elif kind == "gather":
                future = at.dist.gather_object(values[rank], root)
                expected = values if rank == root else None
            else:
                future, expected = at.dist.scatter_object(values, root), values[rank]
            started.append(future)
            wanted.append(expected)
            if rank in pausing:
                await future
        assert await asyncio.gather(*started) == wanted

    @settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=30,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(step, min_size=3, max_size=10))
    def check(program):
        asyncio.run(run(program))

    check()


def test_random_programs_never_mix_their_data():
    assert ranks.in_group(random_programs, 3) == [None] * 3


async def transfer_past_a_waiting_object(rank, size, signals):
    """Rank 1 waits for the next weights, and rank 0 makes them from what rank 1 sends."""
    if rank == 1:
        weights = at.dist.broadcast_object(None, src=0)
        await asyncio.wait_for(at.dist.send(torch.tensor([7]), 0), 5)
        return await weights
    sample = await asyncio.wait_for(at.dist.recv(torch.tensor([0]), 1), 5)
    return await at.dist.broadcast_object(sample.item() + 1, src=0)


def test_a_gloo_transfer_does_not_wait_behind_an_object_collective():
    assert ranks.in_group(transfer_past_a_waiting_object, 2) == [8, 8]


async def receive_from_anyone(rank, size, signals):
    pair = dist.new_group([1, 2])
    if rank != 1:
        await at.dist.send(torch.tensor([rank]), 1)
        if rank == 2:
            for _ in range(2):
                await at.dist.send(torch.tensor([rank]), 1, pair)
        return await at.dist.barrier()
    got = []
    for options in {}, {}, {"group": pair}, {"group": pair, "group_src": 1}:
        incoming = at.dist.recv(torch.tensor([-1]), **options)
        got.append(((await incoming).item(), incoming.src))
    await at.dist.barrier()
    return sorted(got)


def test_recv_names_the_senders_global_rank():
    assert ranks.in_group(receive_from_anyone, 3)[1] == [(0, 0), (2, 2), (2, 2), (2, 2)]


async def lazily_changed_views(rank, size, signals):
    def conjugated():
        return torch.tensor([complex(1, rank + 1)]).conj()

    outputs = [conjugated(), conjugated()]
    await at.dist.all_gather(outputs, conjugated())
    outputs += [await at.dist.all_reduce(x) for x in (conjugated(), conjugated().imag)]
    if rank == 0:
        await at.dist.send(torch.tensor([5.0]), 1)
    else:
        outputs.append(await at.dist.recv(conjugated().imag, 0))
    return [output.item() for output in outputs]


def test_conjugated_and_negated_views_are_read_and_written():
    assert ranks.in_group(lazily_changed_views, 2)[1] == [1 - 1j, 1 - 2j, 2 - 3j, -3, 5]


async def torch_comes_in_between(rank, size, signals):
    if rank:
        await ranks.signalled(signals, "overtaken")
        await at.dist.all_gather_object(None)
        dist.all_reduce(torch.ones(1))
        return
    first, queued = at.dist.all_gather_object(None), at.dist.all_reduce(torch.ones(1))
    work = dist.all_reduce(torch.full((1,), 100.0), async_op=True)
    signals.set("overtaken", "")
    await asyncio.gather(first, at.wrap(work))
    with pytest.raises(RuntimeError, match="overtook"):
        await asyncio.wait_for(queued, 5)
    return


def test_a_collective_that_torchs_has_overtaken_is_refused():
    assert ranks.in_group(torch_comes_in_between, 2) == [None, None]

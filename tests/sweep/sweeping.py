"""The sweep itself, for any function that sends a value and gives back what arrives."""

import asyncio
import itertools
import tracemalloc

import torch

import aiotensor as at
from aiotensor._buffers.memory import cache
from aiotensor._buffers.packing import THREADED
from aiotensor._codec.wire import INLINE_BUDGET
from aiotensor._transport.frames import CHUNK, INLINE, PACK
from aiotensor._transport.shared_memory import DEVICE_SIZES
from aiotensor.dist import _object_collectives, _payload
from tests.sweep import served
from tests.sweep.values import KINDS, STEP, VIEWS, Case, Keeper, KiB, MiB, describe, noise


def around(*thresholds):
    return [size + step for size in thresholds for step in (0, STEP)]


SIZES = [KiB, *around(INLINE_BUDGET, INLINE, PACK, CHUNK, THREADED)]
DEVICE_SIZES = [*SIZES, *around(DEVICE_SIZES[0])]
ROOM = _object_collectives._ROOM // STEP * STEP
COLLECTIVE_SIZES = [
    ROOM // 2 // STEP * STEP,
    ROOM + STEP,
    *SIZES,
    _payload._LENT - STEP,
    _payload._LENT,
    _payload._MAPPED,
]
HUGE = around(64 * MiB)[::-1]
"""Around the largest device buffer."""

_seeds = itertools.count()


def cases(place, size, every_view):
    """With `every_view`, each kind has each, just past the first size at which memory is reused.

    Otherwise the views take turns, and at large ones the kinds do too.
    """
    kinds, views = list(KINDS[place]), list(VIEWS[place])
    if every_view and size == INLINE + STEP:
        pairs = itertools.product(kinds, views)
    else:
        turn = next(_seeds)
        pairs = [(kind, views[(turn + n) % len(views)]) for n, kind in enumerate(kinds)]
        if size >= PACK:
            share = 3 if size < THREADED else 6
            pairs = pairs[turn % share :: share]
    return [Case(place, kind, size, next(_seeds), view) for kind, view in pairs]


class Paths:
    """The bytes that both ends have sent by each path, since this was last asked."""

    def __init__(self, callee):
        self._callee, self._last = callee, None

    async def taken(self):
        now = [served.sent(), await at.rpc_call(self._callee, "sent")]
        last, self._last = self._last or now, now
        return [{path: a[path] - b[path] for path in a} for a, b in zip(now, last, strict=True)]


async def _reach_path(echo, paths, path, place, size):
    """Send plain tensors until one takes the path that its size calls for, in both directions."""
    if size <= INLINE:
        path = None if place == "host" else "socket"  # With no path, it is inside a frame.
    for _ in range(200):
        await paths.taken()
        await echo(noise(place, size, next(_seeds)))
        taken = await paths.taken()
        if all(ends[path] >= size if path else not any(ends.values()) for ends in taken):
            return
        await asyncio.sleep(0.005)
    raise AssertionError(f"{size} bytes on the {place} never went by {path}: {taken}")


async def sweep(echo, place, sizes, callee=None, path=None, callee_keeps=True, every_view=True):
    """`await echo(value, case, expected)` is what arrives. With no case, it is only traffic."""
    keeper, paths, count = Keeper(), Paths(callee), 0
    for size in sizes:
        if path:
            await _reach_path(echo, paths, path, place, size)
        these = cases(place, size, every_view)
        for case in these:
            # It takes the memory of the value before it, if that is free, and asks for a buffer.
            await echo(case._replace(seed=next(_seeds)).make())
            expected = describe(value := case.make())
            keeper.keep(case, await echo(value, tuple(case), expected), expected)
        for case in these[-2:]:
            await echo(case._replace(seed=next(_seeds)).make())
        count += len(these)
        if path and size > INLINE:
            for ends in await paths.taken():
                assert ends[path] >= len(these) * size, f"{size} bytes went by {ends}"
    kept, changed = keeper.finish()
    assert kept == count and not changed, f"{len(changed)} were overwritten: {changed[:3]}"
    if callee is not None:
        kept, changed = await at.rpc_call(callee, "finish")
        assert kept == count * callee_keeps and not changed, f"in the callee: {changed[:3]}"


def _held():
    """Host memory that this process has for values: private buffers in use, and segments."""
    cache.trim(0)
    return tracemalloc.get_traced_memory()[0] + at.stats()["shared_memory_pool_bytes"]


async def check_what_small_parts_keep(echo):
    """The first part uses up the body's room, so the last shares a block with the second."""
    count, small, in_transit = 24, 2 * KiB, 6 * PACK
    kept, sizes = [], (INLINE_BUDGET, PACK - small, small)
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        before = _held()
        for n in range(count):
            parts = [torch.full((size,), n, dtype=torch.uint8) for size in sizes]
            kept.append((await echo([x.numpy() for x in parts] if n % 2 else parts))[-1])
        held = _held() - before
    finally:
        if not was_tracing:
            tracemalloc.stop()
    assert held <= 32 * count * small + in_transit, f"{count} parts keep {held:,} bytes"
    assert [(int(x.min()), int(x.max())) for x in kept] == [(n, n) for n in range(count)]

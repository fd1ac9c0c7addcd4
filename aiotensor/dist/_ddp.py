"""An `async def` as a DDP communication hook.

Ranks must issue collectives in one order, but several buckets' hooks run at once and each goes on
when its own waits happen to end. So a hook's collectives are held back, and the thread that runs
`backward()` lets them in: whenever DDP hands over a bucket, the next one of each unfinished hook,
oldest first, and after the last bucket all the rest in that rotation. The order then depends on
the program alone, also with respect to the collectives of DDP itself and of SyncBatchNorm.
"""

import asyncio
import contextvars
import inspect
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch.distributed import GradBucket  # type: ignore[attr-defined]

from aiotensor import _device
from aiotensor._futures.future import wrap
from aiotensor._futures.interop import is_pending
from aiotensor._futures.work import Callback
from aiotensor._internals.modes import after_backward
from aiotensor._internals.nested_loop import outside_running_loop
from aiotensor._state import capture, refuse_mode_decorated_async, start_task
from aiotensor.dist._ordering import IssueQueue, gate

S = TypeVar("S")


class _Bucket:
    """One call of a hook, as a task."""

    def __init__(
        self,
        call: Callable[[], Awaitable[Any]],
        buffer: torch.Tensor,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        aware = _device.backend.device_of(buffer) is not None
        self.result: Any = torch.futures.Future(devices=[buffer.device] if aware else None)
        self._held: deque[tuple[IssueQueue, Callback]] = deque()
        self._changed = asyncio.Event()
        context = contextvars.copy_context()
        context.run(gate.set, self._hold)
        self._task = start_task(self._run(call), capture(), loop=loop, context=context)

    async def _run(self, call: Callable[[], Awaitable[Any]]) -> None:
        try:
            value = await call()
            if is_pending(value):
                value = await wrap(value)
            if not isinstance(value, torch.Tensor):
                raise TypeError(f"a hook returns the bucket's tensor, not {type(value).__name__}")
            self.result.set_result(value)
        except Exception as error:
            self.result.set_exception(error)
        except asyncio.CancelledError:
            self.result.set_exception(RuntimeError("the communication hook was cancelled"))
        finally:
            self._changed.set()

    def _hold(self, queue: IssueQueue, resume: Callback) -> None:
        self._held.append((queue, resume))
        self._changed.set()

    async def advance(self) -> bool:
        """Wait for the hook's next collective and issue it. False if the hook has ended."""
        while not self._held and not self._task.done():
            self._changed.clear()
            await self._changed.wait()
        if not self._held:
            return False
        queue, resume = self._held.popleft()
        queue.enter(resume)
        await queue.drained()
        return True


class _Rotation:
    """One thread's unfinished hooks, and their loop: the program's may be blocked, or absent."""

    def __init__(self) -> None:
        self.loop = asyncio.SelectorEventLoop()
        self.buckets: list[_Bucket] = []
        weakref.finalize(self, self.loop.close)

    def turn(self, to_the_end: bool) -> None:
        if not self.buckets:
            return
        with outside_running_loop():
            self.loop.run_until_complete(self._turn(to_the_end))

    async def _turn(self, to_the_end: bool) -> None:
        while self.buckets:
            self.buckets = [bucket for bucket in self.buckets if await bucket.advance()]
            if not to_the_end:
                return


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.rotation: _Rotation | None = None


_this_thread = _PerThread()


def comm_hook(
    async_fn: Callable[[S, GradBucket], Coroutine[Any, Any, torch.Tensor]],
) -> Callable[[S, GradBucket], torch.futures.Future[torch.Tensor]]:
    """Make `async def hook(state, bucket) -> Tensor` fit `register_comm_hook`.

    It may await aiotensor's futures that it makes itself. What it raises comes out of `backward()`.
    """
    refuse_mode_decorated_async(async_fn)
    if not any(map(inspect.iscoroutinefunction, (async_fn, type(async_fn).__call__))):
        raise TypeError(f"comm_hook takes an `async def hook(state, bucket)`, not {async_fn!r}")

    def hook(state: S, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        rotation = _this_thread.rotation = _this_thread.rotation or _Rotation()
        if not rotation.buckets:
            # DDP may skip its last bucket. Outside a backward pass, as for `join`, it never does.
            with suppress(RuntimeError):
                after_backward(lambda: rotation.turn(to_the_end=True))
        begun = _Bucket(lambda: async_fn(state, bucket), bucket.buffer(), rotation.loop)
        rotation.buckets.append(begun)
        rotation.turn(to_the_end=bucket.is_last())
        # DDP sees only an error that is raised inside a `then`.
        seen: torch.futures.Future[torch.Tensor] = begun.result.then(lambda done: done.value())
        return seen

    hook.__name__ = hook.__qualname__ = getattr(async_fn, "__name__", type(async_fn).__name__)
    return hook

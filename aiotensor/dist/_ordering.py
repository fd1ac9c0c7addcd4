"""The order in which a group's collectives are issued.

Backends pair collectives by the order in which ranks issue them, and two that are swapped on one
rank exchange data with no error. Ours may take several rounds, or wait for a thread. So each group
has a queue, which a collective joins when it is called and holds until its last round is issued.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch.distributed as dist

from aiotensor import _device
from aiotensor._device import Stream
from aiotensor._futures.entry import in_turn, on_loop
from aiotensor._futures.future import Future
from aiotensor._futures.work import Callback, groups_in_use
from aiotensor._internals.c10d import compares_calls, sequence_counters
from aiotensor.dist._waiting import NOTHING, BlockingThread, suspend

gate: ContextVar[Callable[["IssueQueue", Callback], None] | None] = ContextVar("gate", default=None)
"""If set, it takes each collective that is called, and decides when that enters its queue.

Only a DDP hook's task has one.
"""


class IssueQueue:
    """A first-come lock that any thread may take or pass on, and what goes with one group."""

    def __init__(self, group: Any) -> None:
        self.failures: list[int] = []
        """Shared by the group's NCCL works: see `DeviceWork.of`."""
        self.warm: set[Hashable] = set()
        """The kinds of device collective that have been issued before."""
        self.spare: dict[Hashable, Any] = {}
        """For each kind of object collective on a device: buffers for its first round."""
        self.writers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """By the address of a storage: the last collective that was called to write to it."""
        self.passed = 0
        """How many transfers have passed the queue. Gloo numbers those too."""
        self._group = weakref.ref(group)
        self._counters = sequence_counters(group)
        self._issuing_blocks = compares_calls(group)
        self._issued_up_to: list[int] = []
        self._backends: dict[str, str] = {}
        self._lock = threading.Lock()
        self._taken = False
        self._waiting: deque[Callback] = deque()
        self._streams: dict[Hashable, Stream] = {}

    @property
    def backends(self) -> dict[str, str]:
        """The backend's name for each type of device that the group takes."""
        if not self._backends:
            pairs = (
                pair.partition(":") for pair in dist.get_backend_config(self._group()).split(",")
            )
            self._backends = {kind: name for kind, _, name in pairs}
        return self._backends

    def stream(self, device: int, peer: Hashable = None) -> Stream:
        """Where the holder issues and awaits device work. Each peer has a stream of its own."""
        key = device, peer, _device.backend
        if key not in self._streams:
            self._streams[key] = _device.backend.new_stream(device)
        return self._streams[key]

    def pairs_by_tag(self) -> bool:
        """Whether a host `send` or `recv` may pass the queue.

        Gloo matches them apart from collectives, so a rank may wait for an object that its peer
        makes from what it sends. Those of a DDP hook stay in the queue.
        """
        return gate.get() is None and self.backends.get("cpu") == "gloo"

    def in_order(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """`call`, for a collective that is being called now and may be issued later.

        torch's own functions can't be made to wait for the queue. One that comes in between may be
        paired with this collective on another rank, so this one then refuses to be issued.
        """
        hooked = gate.get() is not None  # A hook's are held back for DDP's, on every rank alike.
        called_at, passed = [count() for count in self._counters], self.passed

        def issue(*args: Any, **kwargs: Any) -> Any:
            now = [count() for count in self._counters]
            if now not in (called_at, self._issued_up_to) and passed == self.passed and not hooked:
                raise RuntimeError(
                    "one of torch.distributed's functions overtook this collective, so the ranks' "
                    "data may be mixed up and the group is unusable: await aiotensor's collectives "
                    "on a group before you call torch's on it, or give each its own group"
                )
            try:
                return call(*args, **kwargs)
            finally:
                self._issued_up_to = [count() for count in self._counters]

        return issue

    def take(self) -> bool:
        """Hold the queue, if that needs no wait. The holder must `release` it."""
        if self._issuing_blocks or gate.get() is not None:
            return False
        with self._lock:
            free, self._taken = not self._taken, True
        return free

    async def turn(self) -> None:
        """Wait to hold the queue, and for a worker thread if issuing would block this one."""
        if not self.take():
            await suspend(partial(gate.get() or IssueQueue.enter, self))
        if self._issuing_blocks:
            await BlockingThread().enter()

    def enter(self, resume: Callback) -> None:
        """Call `resume` when those before it have released the queue."""
        with self._lock:
            if self._taken:
                self._waiting.append(resume)
                return
            self._taken = True
        resume(NOTHING)

    def release(self) -> None:
        with self._lock:
            if not self._waiting:
                self._taken = False
                return
            resume = self._waiting.popleft()
        in_turn(resume, NOTHING)

    def drained(self) -> Future[None]:
        """Done once all that is in the queue now has been issued."""
        future: Future[None] = Future()

        def reached(_: object) -> None:
            self.release()
            on_loop(future.get_loop(), future._set_host_result, None)

        self.enter(reached)
        return future


_queues: weakref.WeakKeyDictionary[Any, IssueQueue] = weakref.WeakKeyDictionary()


def find_group(group: Any) -> Any:
    """The process group that a `group=` argument means, or None if this rank is not in it."""
    if group is None:
        group = dist.group.WORLD
        if group is None:
            raise RuntimeError(
                "there is no default process group: run under torchrun inside `async with "
                "aiotensor.join():`, or call torch.distributed.init_process_group first"
            )
    elif group == dist.GroupMember.NON_GROUP_MEMBER:
        return None
    elif not hasattr(group, "allreduce"):
        raise TypeError(f"group= takes a process group, not a {type(group).__name__}")
    return group


def queue_of(group: Any) -> IssueQueue:
    queue = _queues.get(group)
    if queue is None:
        groups_in_use.add(group)
        queue = _queues.setdefault(group, IssueQueue(group))
    return queue


def device_for(group: Any) -> int:
    """The device on which this rank takes part in `group`."""
    if group.bound_device_id is not None:
        return int(group.bound_device_id.index)
    placement = _device.backend.placement()
    return 0 if placement is None else placement[0]


def rank_in(group: Any, rank: int | None, group_rank: int | None = None) -> int:
    """The place in `group` of a rank that is named globally, or by that place."""
    if (rank is None) == (group_rank is None):
        raise ValueError("name the rank once: either globally, or by its place in the group")
    if rank is not None:
        group_rank = dist.get_group_rank(group, rank)
    if group_rank not in range(group.size()):
        raise ValueError(f"there is no rank {group_rank!r} in a group of {group.size()}")
    return int(group_rank or 0)

"""Whatever is pushed, withdrawn or parked, jobs start once, and in the orders that are promised."""

from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from aiotensor._futures.job_queue import JobQueue


@dataclass(eq=False)
class Reader:
    backed_up: bool = False


@dataclass(eq=False)
class Job:
    reader: Reader | None
    parks: bool
    priority: int = 0
    fence: bool = False
    queued: bool = False
    passes: bool = False


def must_follow(later, earlier):
    if later.fence or earlier.fence:
        return True
    readers = later.reader, earlier.reader
    return later.priority == earlier.priority and (readers[0] is readers[1] or None in readers)


ACTIONS = st.sampled_from(["push"] * 6 + ["pop"] * 3 + ["withdraw", "toggle", "fence"])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(ACTIONS, st.integers(0, 2), st.integers(0, 1), st.booleans()), min_size=20)
)
def test_no_job_passes_one_that_it_must_follow_and_none_is_lost(steps):
    queue, readers, waiting = JobQueue(), [Reader(), Reader(), None], []

    def pop():
        job, _ = queue.pop()
        if job is None:
            assert all(each.reader.backed_up for each in waiting)
            return False
        passed = waiting[: waiting.index(job)]
        assert not any(must_follow(job, each) for each in passed)
        assert job.passes or not passed
        waiting.remove(job)
        return True

    def set_backed_up(reader, backed_up):
        reader.backed_up = backed_up
        if not backed_up:
            queue.unpark(reader)

    for action, index, priority, flag in steps:
        if action == "push":
            waiting.append(Job(readers[index], flag, priority))
            queue.push(waiting[-1], priority)
        elif action == "fence":
            waiting.append(Job(None, False, fence=True))
            queue.push_fence(waiting[-1])
        elif action == "withdraw" and waiting:
            assert queue.withdraw(waiting.pop(index % len(waiting)))
        elif action == "toggle":
            set_backed_up(readers[priority], flag)
        else:
            pop()
        assert queue.live == len(waiting)
    for reader in readers[:2]:
        set_backed_up(reader, False)
    while pop():
        pass
    assert not waiting

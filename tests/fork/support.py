"""Running a function in a forked child, as `multiprocessing` does."""

import multiprocessing
import os
import traceback
from contextlib import contextmanager, suppress

forking = multiprocessing.get_context("fork")


def _report(pipe, fn):
    pipe.recv()
    try:
        pipe.send(fn())
    except BaseException:
        pipe.send(AssertionError(traceback.format_exc()))


@contextmanager
def child(fn):
    """Forks now. Yields a function that has the child run `fn`, and gives its result."""
    ours, theirs = forking.Pipe()
    process = forking.Process(target=_report, args=(theirs, fn))

    def result():
        ours.send(None)
        assert ours.poll(60), "the child hung"
        if isinstance(value := ours.recv(), AssertionError):
            raise value
        process.join(60)
        assert process.exitcode == 0
        return value

    with ours:
        with theirs:
            process.start()
        try:
            yield result
        finally:
            process.kill()
            process.join()


def in_child(fn):
    with child(fn) as result:
        return result()


def descriptors():
    """What this process's descriptors stand for."""
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            found.add(os.readlink(f"/proc/self/fd/{number}"))
    return found

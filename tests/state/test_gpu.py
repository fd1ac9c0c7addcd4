"""torch's and CuPy's streams and devices, on a real GPU."""

import asyncio
import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import aiotensor as at
from aiotensor._internals import cupy_state
from aiotensor._state import capture
from tests.state.support import pause

pytestmark = pytest.mark.gpu

TRIALS = 20
SLOW = 40_000_000  # cycles: about 20 ms


@pytest.fixture(autouse=True)
def cuda_in_use():
    torch.cuda.init()


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


async def stale_reads(streams, use, write_slowly, read):
    """How often a task misses its own write, when a neighbour changes stream during an await."""

    async def writer(value):
        with use(streams[0]):
            write_slowly(value)
            await pause()
            return read()

    async def neighbour():
        with use(streams[1]):
            await pause(2)

    stale = 0
    for value in range(1, TRIALS + 1):
        found, _ = await asyncio.gather(writer(value), neighbour())
        stale += found != value
        torch.cuda.synchronize()
    return stale


def compare_stale_reads(streams, use, write_slowly, read):
    with use(streams[0]):  # Loading a kernel for the first time waits for the device.
        write_slowly(0)
        read()
    with ThreadPoolExecutor(1) as thread:  # Plain asyncio leaves its thread on a wrong stream.
        plain = thread.submit(asyncio.run, stale_reads(streams, use, write_slowly, read)).result()
    ours = at.run(stale_reads(streams, use, write_slowly, read))
    print(f"stale reads of {TRIALS}: plain asyncio {plain}, in a runtime {ours}")
    assert ours == 0
    assert plain >= TRIALS - 2  # All of them, unless the host is held up for the kernel's length.


def test_no_stale_read_across_an_await_with_torch():
    x = torch.zeros(1, device="cuda")
    torch.cuda.synchronize()

    def write_slowly(value):
        torch.cuda._sleep(SLOW)
        x.fill_(value)

    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    compare_stale_reads(streams, torch.cuda.stream, write_slowly, x.item)


def test_no_stale_read_across_an_await_with_cupy(cupy):
    x = torch.zeros(1, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    array = cupy.from_dlpack(x)

    def write_slowly(value):
        with torch.cuda.stream(torch.cuda.ExternalStream(cupy.cuda.get_current_stream().ptr)):
            torch.cuda._sleep(SLOW)
        array.data.memset_async(value, 1)

    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    compare_stale_reads(streams, lambda stream: stream, write_slowly, lambda: int(array.get()[0]))


async def nest(use, current, outer, inner, steps):
    default = current()
    with use(outer):
        await pause(steps)
        with use(inner):
            await pause(steps)
            assert current() == inner
            assert await at.to_thread(current) == inner
            child = asyncio.create_task(look(current))
        assert current() == outer
        assert await child == inner
    await pause()
    assert current() == default


async def look(current):
    return current()


async def nested_streams(new, use, current):
    default = current()
    await asyncio.gather(*(nest(use, current, new(), new(), steps) for steps in (1, 3, 2, 5)))
    assert current() == default


def test_nested_torch_streams(run):
    run(nested_streams(torch.cuda.Stream, torch.cuda.stream, torch.cuda.current_stream))


def test_nested_cupy_streams(run, cupy):
    run(nested_streams(cupy.cuda.Stream, lambda stream: stream, cupy.cuda.get_current_stream))
    assert cupy_state.read(False) is None


def test_cupys_use_and_device_stack_are_local(run, cupy):
    async def task(depth):
        stream = cupy.cuda.Stream().use()
        with contextlib.ExitStack() as stack:
            for _ in range(depth):
                stack.enter_context(cupy.cuda.Device(0))
                await pause()
            assert capture().cupy.device_stack == (0,) * depth
            assert cupy.cuda.get_current_stream() is stream

    async def main():
        await asyncio.gather(task(1), task(3), task(2))
        assert cupy.cuda.get_current_stream().ptr == 0

    run(main())


def test_cuda_autocast_is_local(run):
    async def task(dtype):
        x = torch.ones(2, 2, device="cuda")
        with torch.autocast("cuda", dtype) if dtype != x.dtype else contextlib.nullcontext():
            await pause(2)
            assert (x @ x).dtype == dtype

    async def main():
        await asyncio.gather(*map(task, (torch.float16, torch.float32, torch.bfloat16)))

    run(main())


FIRST_USE = """
import asyncio, torch, aiotensor as at

async def task():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        await asyncio.sleep(0)
        assert torch.cuda.current_stream() == stream

async def idle():
    with torch.no_grad():
        await asyncio.sleep(0)

async def main():
    await asyncio.gather(idle(), idle())
    assert not torch.cuda.is_initialized() and not torch._C._cuda_hasPrimaryContext(0)
    await asyncio.gather(task(), idle(), task())
    assert torch.cuda.current_stream() == torch.cuda.default_stream()

at.run(main())
"""


def test_a_runtime_makes_no_context_and_notices_the_first_use():
    subprocess.run([sys.executable, "-c", FIRST_USE], check=True)

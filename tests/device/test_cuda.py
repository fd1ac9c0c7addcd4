"""CUDA's corners: other allocators, graph captures, CuPy's streams, forks and faults."""

import asyncio
import contextlib
import gc
import os
import sys
import threading
import time
import weakref

import pytest
import torch

import aiotensor as at
from aiotensor import _device
from tests.devices import in_fresh_process

pytestmark = pytest.mark.gpu

CYCLES = 200_000_000  # About 0.1 s.
MALLOC_ASYNC = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def hold(stream, seconds=0.3):
    """Occupy a CuPy stream without torch. The list that is returned fills at the end."""
    ended = []
    stream.launch_host_func(lambda _: (time.sleep(seconds), ended.append(True)), None)
    return ended


def echo(x):
    return x


async def echoes_in_a_pool():
    sent = [
        torch.tensor(3.0, device="cuda"),
        torch.randn(100_000, device="cuda", dtype=torch.complex64)[7:],
        torch.randn(512, 1024, device="cuda").bfloat16().T,
        torch.randn(18 << 20, device="cuda"),
    ]
    async with at.spawn(1) as pool:
        for _ in range(3):
            got = [await at.rpc_call(pool, echo, x) for x in sent]
            assert all(map(torch.equal, got + await at.rpc_call(pool, echo, sent), sent * 2))


async def awaits_foreign_memory():
    import cupy

    x = torch.from_dlpack(cupy.empty(1024, dtype="float32"))
    assert await at.ready(x) is x
    assert (await asyncio.gather(at.to_thread(lambda: time.sleep(0.05) or x)))[0] is x


@pytest.mark.parametrize("main", [echoes_in_a_pool, awaits_foreign_memory])
def test_with_cudas_own_allocator(cupy, main):
    in_fresh_process(main, **MALLOC_ASYNC)


@contextlib.contextmanager
def on_another_thread(capture):
    """Holds the `capture` context open there. An error inside it is raised here."""
    began, end, errors = threading.Event(), threading.Event(), []

    def run():
        try:
            with capture():
                began.set()
                end.wait(60)
        except Exception as error:
            errors.append(error)
        began.set()

    thread = threading.Thread(target=run)
    thread.start()
    began.wait(60)
    try:
        yield
        assert thread.is_alive()
    finally:
        end.set()
        thread.join()
    assert not errors


async def beside_torchs_capture(which):
    x, items = torch.ones(4, device="cuda").mul_(1), torch.ones(8, 2 << 20, device="cuda")
    event = torch.cuda.current_stream().record_event()

    @contextlib.contextmanager
    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.mul_(2)
            yield

    @at.batched(max_size=8)
    def count(batch):
        return [len(batch)] * len(batch)

    async def batch():
        assert await asyncio.gather(*map(count, items)) == [8] * 8

    async def transfers():
        for size in 1024, 4 << 20:
            assert (await at.to(await at.to(torch.ones(size), "cuda"), "cpu")).sum() == size
        await at.wrap(event)
        _device.backend.check()

    work = {"batch": batch, "transfers": transfers}[which]
    await work()
    await asyncio.sleep(0.05)
    with on_another_thread(capture):
        await work()


@pytest.mark.parametrize("which", ["batch", "transfers"])
def test_another_threads_capture_survives(which):
    in_fresh_process(beside_torchs_capture, which)


async def beside_a_capture_of_a_blocking_stream():
    import cupy

    x, array, stream = torch.zeros(1, device="cuda"), cupy.empty(16), cupy.cuda.Stream()
    side = torch.cuda.Stream()
    await at.ready(x.fill_(1))

    @contextlib.contextmanager
    def capture():
        stream.begin_capture()
        array.data.memset_async(0, 16, stream)
        yield
        stream.end_capture()

    torch.cuda._sleep(5 * CYCLES)
    earlier = torch.cuda.current_stream().record_event()
    with on_another_thread(capture):
        await at.ready()
        assert earlier.query()
        with torch.cuda.stream(side):
            torch.cuda._sleep(5 * CYCLES)
            future = at.ready(x.fill_(7))
        await future.ordered()
        _device.backend.check()
    assert x.item() == 7


def test_the_default_stream_is_awaited_while_a_blocking_one_is_captured(cupy):
    in_fresh_process(beside_a_capture_of_a_blocking_stream)


async def test_a_check_inside_a_capture_leaves_it_intact():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.mul_(2)
        _device.backend.check()
    graph.replay()
    assert x.tolist() == [2] * 4


async def checks_a_broken_device():
    x = torch.ones(4, device="cuda")
    x.record_stream(torch.cuda.Stream())
    with pytest.raises(RuntimeError, match="assert"):
        x[torch.tensor([99], device="cuda")].cpu()
    with pytest.raises(at.DeviceError, match="faulted"):
        await asyncio.to_thread(_device.backend.check)
    del x  # torch would abort here.


def test_a_check_finds_a_fault_and_keeps_the_process_alive():
    in_fresh_process(checks_a_broken_device)


async def with_cupy_alone():
    import cupy

    await at.ready()
    assert not torch.cuda.is_initialized()
    cupy.empty(4)
    if not (pid := os.fork()):
        os._exit(len(_device.backend.active_devices()))
    assert os.waitpid(pid, 0)[1] == 0
    ended = hold(cupy.cuda.get_current_stream())
    await at.ready()
    assert ended


def test_ready_covers_cupy_before_torch_has_used_cuda(cupy):
    in_fresh_process(with_cupy_alone)


async def with_a_default_stream_for_each_thread():
    import cupy

    array, ends = cupy.empty(4), []

    def produce():
        ends.append(hold(cupy.cuda.get_current_stream()))
        return array

    for stream in torch.cuda.default_stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            await at.to_thread(produce).ordered()
            cupy.cuda.get_current_stream().synchronize()
            assert ends[-1]


def test_cupys_per_thread_default_streams_are_ordered(cupy):
    in_fresh_process(with_a_default_stream_for_each_thread, CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1")


async def with_consumers_whose_streams_are_gone():
    import cupy

    weights, streams = [torch.ones(4, device="cuda"), cupy.empty(4)], weakref.WeakSet()
    for _ in range(20):
        future = at.Future()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            both = asyncio.gather(future)
        streams.add(stream)
        del stream
        future.set_result([torch.ones(1024, device="cuda"), weights])
        await both
        del both, future
        await asyncio.sleep(0.001)
        assert torch.ones(1024, device="cuda").sum().item() == 1024
    assert len(streams) <= 2


def test_a_consumers_cupy_stream_may_be_dropped(cupy):
    in_fresh_process(with_consumers_whose_streams_are_gone)


async def test_a_tensor_is_safe_to_free_on_a_cupy_stream(cupy):
    consumer = cupy.cuda.Stream(non_blocking=True)
    target = cupy.empty(1 << 18, "float32")
    for cycles in 0, CYCLES:  # The first time makes streams and loads kernels.
        future = at.ready(torch.full((1 << 18,), 5.0, device="cuda"))
        with consumer:
            x = await future
        del future
        await asyncio.sleep(0)
        with torch.cuda.stream(torch.cuda.ExternalStream(consumer.ptr)):
            torch.cuda._sleep(cycles)
        target.data.copy_from_async(x.data_ptr(), x.nbytes, consumer)
        del x
        others = [torch.full((1 << 18,), 9.0, device="cuda") for _ in range(4)]
        consumer.synchronize()
        assert set(target.get()) == {5} and len(others) == 4


async def forks():
    import cupy

    with cupy.cuda.Device(0), torch.cuda.stream(torch.cuda.Stream()):
        garbage = [await at.ready(cupy.empty(4))]
        await asyncio.sleep(0)
        if not (pid := os.fork()):
            sys.unraisablehook = lambda _: os._exit(1)
            garbage.clear()
            gc.collect(0)
            os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def test_a_forked_child_leaves_its_parents_cuda_alone(cupy):
    in_fresh_process(forks)


def test_no_stream_is_given_two_jobs(rig):
    if rig.backend.name not in ("cupy", "torch.cuda"):
        pytest.skip("only the CUDA backends make their own streams")
    made = [rig.backend.public_stream(rig.backend.new_stream(0)) for _ in range(40)]
    made += [torch.cuda.Stream(priority=priority) for priority in (0, -1) for _ in range(32)]
    assert len({stream.cuda_stream for stream in made}) == len(made)


@pytest.mark.parametrize("kind", ["torch.cuda", "torch", "cupy"])
async def test_a_wrapped_event_may_be_recorded_again(rig, cupy, kind):
    if rig.backend.name == "simulated" or (kind == "cupy" and rig.backend.name != "cupy"):
        pytest.skip("the backend doesn't take this event")
    if kind == "torch.cuda" and rig.backend.name == "torch.accelerator":
        pytest.skip("the backend doesn't take this event")
    event = {"torch.cuda": torch.cuda.Event, "torch": torch.Event, "cupy": cupy.cuda.Event}[kind]()

    def wrap_on(stream):
        event.record(cupy.cuda.Stream.from_external(stream) if kind == "cupy" else stream)
        return at.wrap(event)

    busy, idle = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(5 * CYCLES)
    first, second = wrap_on(busy), wrap_on(idle)
    await first
    assert busy.query()
    await second

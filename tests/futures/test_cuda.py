"""What only a real GPU can show."""

import asyncio
import subprocess
import sys
import textwrap
import threading

import pytest
import torch

import aiotensor as at

pytestmark = pytest.mark.gpu

CYCLES = 100_000_000  # About 50 ms.


def run_script(source):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)], capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_a_device_side_assert_fails_pending_futures_and_hangs_nothing():
    output = run_script("""
        import asyncio, torch, aiotensor as at
        assert not torch.cuda.is_initialized()

        async def main():
            x, bad = torch.ones(4, device="cuda"), torch.tensor([99], device="cuda")
            await at.ready(x[bad * 0]).then(lambda y: y + 1)
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(10**9)
                futures = [at.ready()]
            torch.cuda._sleep(10**8)
            futures.append(at.ready(x[bad]))
            futures.append(futures[-1].then(lambda y: y + 1))
            errors = await asyncio.gather(*futures, return_exceptions=True)
            errors += await asyncio.gather(at.ready(), return_exceptions=True)
            print(*(type(error).__name__ for error in errors), flush=True)

        at.run(main())
    """)
    assert output.split()[-4:] == ["DeviceError"] * 4


def test_a_torch_rpc_future(tmp_path):
    output = run_script(f"""
        import os, torch, aiotensor as at
        from torch.distributed import rpc
        os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
        options = rpc.TensorPipeRpcBackendOptions(
            init_method="file://{tmp_path}/store", device_maps={{"me": {{0: 0}}}},
            _transports=["uv"], _channels=["cuda_basic", "basic"],
        )
        rpc.init_rpc("me", rank=0, world_size=1, rpc_backend_options=options)

        async def main():
            x = torch.ones(1 << 20, device="cuda")
            with at.stream(x):
                y = await at.wrap(rpc.rpc_async("me", torch.add, (x, 2)))
                print(y.device, y.mean().item())

        at.run(main())
        rpc.shutdown()
    """)
    assert output.split()[-2:] == ["cuda:0", "3.0"]


async def test_a_graph_capture_in_another_thread_survives_the_poller(rig):
    if rig.backend.name not in ("cupy", "torch.cuda"):
        pytest.skip("only the CUDA backends poll in relaxed mode")
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    capturing, polled, errors = threading.Event(), threading.Event(), []

    def capture():
        try:
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin()
                x.mul_(2)
                capturing.set()
                polled.wait(30)
                graph.capture_end()
        except RuntimeError as error:
            errors.append(error)

    with torch.cuda.stream(torch.cuda.Stream()):
        thread = threading.Thread(target=capture)
        thread.start()
        capturing.wait(30)
        try:
            torch.cuda._sleep(CYCLES)
            await at.ready().then(lambda _: None)
        finally:
            polled.set()
            thread.join()
    assert not errors
    graph.replay()
    assert x.tolist() == [2] * 4


async def test_work_under_capture_is_refused_and_the_capture_survives():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.mul_(2)
        with pytest.raises(RuntimeError, match="replay"):
            at.ready(x)
    graph.replay()
    assert x.tolist() == [2] * 4


@pytest.mark.parametrize("make", [torch.cuda.Event, lambda: torch.Event("cuda")])
async def test_an_event_that_was_never_recorded(make):
    event = make()
    with pytest.raises(ValueError, match="never recorded"):
        at.wrap(event)
    torch.cuda._sleep(CYCLES)
    event.record()
    await at.wrap(event)
    assert event.query()


async def test_a_cuda_aware_torch_future():
    source = torch.futures.Future(devices=["cuda:0"])
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(4, device="cuda")
        torch.cuda._sleep(CYCLES)
        source.set_result(x.fill_(7))
    assert (await at.wrap(source)).tolist() == [7] * 4


async def test_cupy_arrays_events_and_streams():
    cupy = pytest.importorskip("cupy")
    (cupy.zeros(4) + 1).fill(7)
    with cupy.cuda.Stream(non_blocking=True) as producer:
        x = cupy.zeros(4)
        with torch.cuda.stream(torch.cuda.ExternalStream(producer.ptr)):
            torch.cuda._sleep(CYCLES)
        x.fill(7)
        futures = [at.ready({"x": x}), at.ready(), at.wrap(producer), at.wrap(producer.record())]
    await asyncio.sleep(0.002)
    assert not any(future.done() for future in futures)
    with cupy.cuda.Stream(non_blocking=True):
        assert ((await futures[0].ordered())["x"] + 1).tolist() == [8] * 4
    await asyncio.gather(*futures)


async def test_a_cupy_array_is_safe_to_free_on_the_consumers_stream():
    cupy = pytest.importorskip("cupy")
    cupy.full(4, 5.0) + 1
    producer, consumer = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    with producer:
        future = at.ready(cupy.full(4, 5.0))
    with consumer:
        cupy.empty(4)
        x = await future
        del future
        await asyncio.sleep(0)
        with torch.cuda.stream(torch.cuda.ExternalStream(consumer.ptr)):
            torch.cuda._sleep(CYCLES)
        y = x + 1
        del x
        with producer:
            cupy.full(4, 9.0)
        assert y.tolist() == [6] * 4

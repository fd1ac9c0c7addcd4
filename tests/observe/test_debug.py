import asyncio
import contextlib
import linecache
import logging
import re
import statistics
import sys
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import aiotensor as at
from aiotensor import _device
from aiotensor._telemetry.debug import debugging


@pytest.fixture
def reports(caplog):
    """Gives each report so far: the text of the line that it names, and its advice."""

    def read():
        found = []
        for record in caplog.get_records("call"):
            if record.name == "aiotensor" and record.levelno == logging.WARNING:
                text = record.getMessage()
                file, line = re.match(r"(.*?):(\d+) blocked the event loop", text).groups()
                assert file == __file__
                found.append(
                    (linecache.getline(file, int(line)).strip(), text.partition("Use ")[2])
                )
        return found

    return read


def check(found, expected):
    assert [line for line, _ in found] == list(expected)
    for line, advice in found:
        assert expected[line] in advice


async def test_each_blocking_line_is_named_once_with_what_to_await(rig, reports):
    x, large = rig.tensor([1.0]), torch.ones(1 << 19)
    room = rig.backend.empty_like(large, 0)
    async with at.runtime(debug=True):
        for _ in range(2):
            x.item()
            x.cpu()
            x.tolist()
            y = 1 if x else 2
            torch.nonzero(x)
            rig.stream().synchronize()
            x.copy_(torch.ones(1))
            room.copy_(large, non_blocking=True)
    assert y == 1
    expected = {
        "x.item()": '(await at.to(x, "cpu")).item()',
        "x.cpu()": 'await at.to(x, "cpu")',
        "x.tolist()": '(await at.to(x, "cpu")).tolist()',
        "y = 1 if x else 2": 'await at.to(x, "cpu")',
        "torch.nonzero(x)": "at.to_thread",
        "rig.stream().synchronize()": "await at.ready()",
        "x.copy_(torch.ones(1))": "await at.to(x, device)",
        "room.copy_(large, non_blocking=True)": "pageable",
    }
    check(reports(), expected)


async def test_threads_host_work_and_aiotensors_own_calls_are_silent(rig, reports):
    x, service = rig.tensor([1.0]), at.Service()
    service.expose(at.batched(4)(lambda batch: batch + 1), name="bump")
    pinned = rig.backend.pinned(4 << 20)
    async with at.runtime(debug=True), at.serve(service) as server, at.connect(server.address) as p:
        assert await at.to_thread(x.item) == await asyncio.to_thread(lambda: x.item()) == 1
        assert torch.ones(1).item() == 1
        rig.backend.empty(4 << 20, 0).copy_(pinned, non_blocking=True)
        for size in 1, 1 << 20:
            there = await at.to(torch.ones(size), rig.device)
            assert (await at.to(there * 2, "cpu"))[0] == 2
        assert (await at.to(await at.rpc_call(p, "bump", x), "cpu")).tolist() == [2]
        await at.to_thread(rig.stream().synchronize)
        assert await at.ready(x).then(torch.Tensor.item) == 1  # It has no line of the user's.
    assert not reports()


async def test_handlers_callbacks_and_libraries_lead_back_to_the_users_line(rig, reports):
    x, service = rig.tensor([1.0]), at.Service()

    @service.expose
    def handler():
        return x.sum().item()

    def callback(value):
        return float(value)

    async with at.runtime(debug=True), at.serve(service) as server, at.connect(server.address) as p:
        await at.rpc_call(p, handler)
        await at.ready(x).then(callback)
        assert statistics.fmean([x[0]]) == 1
    expected = {
        "return x.sum().item()": ".item()",
        "return float(value)": 'await at.to(x, "cpu")',
        "assert statistics.fmean([x[0]]) == 1": "at.to_thread",
    }
    check(reports(), expected)


async def test_waiting_for_a_collective_or_a_torch_future(reports):
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    group = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options)
    future = torch.futures.Future()
    async with at.runtime(debug=True):
        await at.wrap(group.allreduce([torch.ones(1)]))
        group.allreduce([torch.ones(1)]).wait()
        future.add_done_callback(lambda done: done.wait())
        threading.Timer(0.2, future.set_result, [1]).start()
        assert future.wait() == 1
        future.wait()
    expected = {
        "group.allreduce([torch.ones(1)]).wait()": "await at.wrap(work_or_future)",
        "assert future.wait() == 1": "await at.wrap(work_or_future)",
    }
    check(reports(), expected)


@pytest.mark.parametrize(
    ("variable", "argument", "on"),
    [
        ("", None, False),
        ("0", None, False),
        ("1", None, True),
        ("1", False, False),
        ("", True, True),
    ],
)
def test_the_switches(sim_devices, reports, monkeypatch, variable, argument, on):
    monkeypatch.setenv("AIOTENSOR_DEBUG", variable)

    async def main():
        sim_devices.tensor([1]).item()

    async def hosted():
        async with at.runtime(debug=argument):
            await asyncio.create_task(main())

    at.run(main(), debug=argument)
    asyncio.run(hosted())
    assert len(reports()) == 2 * on


def torch_as_it_is():
    owners = (torch.Tensor, torch._C.Future, dist.Work, torch.cuda.Stream, torch.cuda.Event)
    found = [{name: id(value) for name, value in vars(owner).items()} for owner in owners]
    return found, list(warnings.filters), id(getattr(torch._C, "_cuda_synchronize", None))


async def test_it_nests_keeps_to_its_loop_and_leaves_nothing_behind(rig, reports):
    x, before = rig.tensor([1.0]), torch_as_it_is()

    async def elsewhere():
        x.cpu()

    with pytest.raises(KeyError):
        async with at.runtime(debug=True):
            async with at.runtime(debug=True):
                await asyncio.to_thread(at.run, elsewhere())
            x.item()
            raise KeyError
    x.tolist()
    assert [line for line, _ in reports()] == ["x.item()"]
    assert torch_as_it_is() == before
    assert not torch.cuda.is_available() or not torch.cuda.get_sync_debug_mode()


async def test_it_replaces_nothing_of_torchs_and_leaves_no_mode_or_profile_function():
    before, large = torch_as_it_is()[0], torch.ones(1 << 19)
    async with at.runtime(debug=True):
        assert torch_as_it_is()[0] == before
        assert large.to(torch.float64).dtype == torch.float64
        with pytest.raises(RuntimeError):
            large.copy_(torch.ones(3))
        assert not torch.overrides.has_torch_function((large,))
    assert sys.getprofile() is None


async def test_it_leaves_a_running_profiler_alone(caplog):
    def profiler(frame, event, argument):
        pass

    sys.setprofile(profiler)
    try:
        async with at.runtime(debug=True):
            pass
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    assert "A profiler is running" in caplog.text


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_cudas_own_ways_to_wait covers it")
async def test_torchs_explicit_waits_are_seen_even_where_they_fail(reports):
    async with at.runtime(debug=True):
        with contextlib.suppress(Exception):
            torch.cuda.synchronize()
        with contextlib.suppress(Exception):
            torch.accelerator.synchronize()
        with contextlib.suppress(Exception):
            torch.cuda.Event.synchronize(None)
        with contextlib.suppress(Exception):
            torch.cuda.Stream.synchronize(None)
    assert ["await at.ready()" in advice for _, advice in reports()] == [True] * 4


def test_cupys_methods_are_wrapped_and_put_back(reports, monkeypatch):
    class Event:
        def synchronize(self):
            return "waited"

    cuda = SimpleNamespace(Event=Event, Stream=type("Stream", (Event,), {}), ExternalStream=object)
    before = dict(vars(Event)), dict(vars(cuda.Stream))

    async def main():
        assert cuda.Stream().synchronize() == "waited"

    with asyncio.Runner() as runner, monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
        with debugging(runner.get_loop()):
            patch.undo()
            runner.run(main())
    assert [line for line, _ in reports()] == ['assert cuda.Stream().synchronize() == "waited"']
    assert (vars(Event), vars(cuda.Stream)) == before


async def test_torch_behaves_as_without_it():
    handled = {torch.Tensor.to: "handled"}

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return handled.get(func) or super().__torch_function__(func, types, args, kwargs)

    async with at.runtime(debug=True):
        assert torch.ones(1).as_subclass(Subclass).to("cpu") == "handled"
        assert torch.nn.LazyLinear(2).to(torch.float64).weight.dtype == torch.float64
        with torch.device("meta"):
            assert torch.ones(1).to(torch.int8).is_meta


async def test_it_breaks_no_compiled_graph_while_on_or_afterwards():
    def convert(x):
        return torch.Tensor.to(x.to(torch.float64).copy_(x), torch.int32)

    compiled = torch.compile(convert, backend="eager", fullgraph=True)
    async with at.runtime(debug=True):
        assert compiled(torch.ones(1)).dtype == torch.int32
    assert compiled(torch.ones(2, 2)).dtype == torch.int32


async def test_torchs_sync_warnings_become_reports_and_no_others_are_touched(reports, monkeypatch):
    """Stands in for a CUDA build, whose operations warn so while the mode is on."""
    modes = [0]
    monkeypatch.setattr(_device.backend, "type", "cuda")
    monkeypatch.setattr(torch._C, "_cuda_get_sync_debug_mode", lambda: modes[-1], raising=False)
    monkeypatch.setattr(torch._C, "_cuda_set_sync_debug_mode", modes.append, raising=False)
    text = "called a synchronizing CUDA operation (Triggered internally)"
    with warnings.catch_warnings(action="error"):
        async with at.runtime(debug=True):
            await asyncio.to_thread(warnings.warn, text)
            warnings.warn(text, stacklevel=1)
            with pytest.raises(UserWarning):
                warnings.warn("another", stacklevel=1)
    assert [line for line, _ in reports()] == ["warnings.warn(text, stacklevel=1)"]
    assert modes == [0, 1, 0]


@pytest.mark.gpu
async def test_cudas_own_ways_to_wait(reports):
    x, event = torch.ones(4, device="cuda"), torch.cuda.Event()
    event.record()
    with warnings.catch_warnings(record=True) as caught:
        async with at.runtime(debug=True):
            torch.cuda.synchronize()
            torch.accelerator.synchronize()
            event.synchronize()
            torch.tensor([1], device="cuda")
            torch.ones(4).cuda()
            torch.ones(1 << 20).to("cuda", non_blocking=True)
            x[x > 0]
            repr(x)
            await at.to_thread(x.cpu)
    expected = {
        "torch.cuda.synchronize()": "await at.ready()",
        "torch.accelerator.synchronize()": "await at.ready()",
        "event.synchronize()": "await at.wrap(stream_or_event)",
        'torch.tensor([1], device="cuda")': "await at.to(x, device)",
        "torch.ones(4).cuda()": "await at.to(x, device)",
        'torch.ones(1 << 20).to("cuda", non_blocking=True)': "pageable",
        "x[x > 0]": "at.to_thread",
        "repr(x)": 'await at.to(x, "cpu")',
    }
    check(reports(), expected)
    assert not [warning for warning in caught if "ynchroniz" in str(warning.message)]


@pytest.mark.gpu
async def test_cupys_ways_to_wait(reports):
    cupy = pytest.importorskip("cupy")
    stream = cupy.cuda.Stream()
    async with at.runtime(debug=True):
        stream.synchronize()
        stream.record().synchronize()
    assert [line for line, _ in reports()] == [
        "stream.synchronize()",
        "stream.record().synchronize()",
    ]

"""The simulated backend reports what a real device would get wrong only sometimes."""

import pytest
import torch

from aiotensor import DeviceError
from aiotensor.testing import SimulatedDevices


def test_an_unordered_read_names_both_places():
    with pytest.raises(AssertionError) as report, SimulatedDevices() as sim:
        x = sim.tensor([1.0])
        with sim.use(sim.stream()):
            x + 1
    first = test_an_unordered_read_names_both_places.__code__.co_firstlineno
    assert f"read at {__file__}:{first + 4}" in str(report.value)
    assert f"write at {__file__}:{first + 2}" in str(report.value)


def test_finished_work_is_not_ordered_until_the_host_has_seen_it():
    with pytest.raises(AssertionError, match="not ordered"), SimulatedDevices() as sim:
        x = sim.tensor([1.0])
        sim.advance()
        with sim.use(sim.stream()):
            x.add_(1)


def test_a_reuse_before_another_stream_has_read():
    with pytest.raises(AssertionError, match="may be reused"), SimulatedDevices() as sim:
        x, side = sim.tensor([1.0]), sim.stream()
        sim.order(side.key, sim.current_stream(0))
        with sim.use(side):
            x + 1
        del x


def test_pinned_memory_overwritten_in_flight():
    with pytest.raises(AssertionError, match="pinned"), SimulatedDevices() as sim:
        pinned = sim.pinned(4)
        sim.empty(4, 0).copy_(pinned, non_blocking=True)
        pinned.fill_(1)
        sim.advance()


def test_views_and_separate_ranges_do_not_race(sim_devices):
    x = sim_devices.tensor([1.0, 2.0])
    assert x.tolist() == [1, 2]
    for index in (0, 1):
        side = sim_devices.stream()
        with sim_devices.use(side):
            x[index : index + 1].mul_(2)
        x.record_stream(side)
    assert not sim_devices.races


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_ordinary_operations(sim_devices, mode):
    with mode():
        x = sim_devices.tensor([[1.0, 2.0], [3.0, 4.0]], device=1)
        y = torch.cat([x @ x, x.T.contiguous()]).to(torch.float64).sum(0)
        assert y.device == sim_devices.device(1)
        assert y.to(sim_devices.device(0)).cpu().tolist() == [25, 39]
        assert type(y.cpu()) is torch.Tensor
        with pytest.raises(RuntimeError, match="one device"):
            x + sim_devices.tensor([1.0], device=0)


def test_a_fault_is_sticky_and_stays_on_its_device(sim_devices):
    events = [sim_devices.record(sim_devices.current_stream(index)) for index in (0, 1)]
    sim_devices.fault(1)
    sim_devices.advance()
    assert sim_devices.query(events[0])
    with pytest.raises(DeviceError):
        sim_devices.query(events[1])
    with pytest.raises(DeviceError):
        sim_devices.tensor([1.0], device=1)


def test_a_device_has_a_context_from_the_line_that_first_touches_it(sim_devices):
    sim_devices.check()
    assert sim_devices.contexts == {}
    sim_devices.tensor([1.0], device=1)
    assert list(sim_devices.contexts) == [1] and __file__ in sim_devices.contexts[1]
    sim_devices.fault(1)
    with pytest.raises(DeviceError):
        sim_devices.check()


def test_a_stream_of_the_wrong_device_is_refused(sim_devices):
    x, other = sim_devices.tensor([1.0]), sim_devices.stream(1).key
    with pytest.raises(ValueError, match="neither end"):
        sim_devices.copy_bytes(x.clone(), 0, x, 0, 4, other)
    with pytest.raises(ValueError, match="not its own"):
        sim_devices.place((0, (other, other)))

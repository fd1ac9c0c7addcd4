"""What every backend with devices must do."""

import threading

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from aiotensor import _device


def test_an_event_fires_only_after_the_work_before_it(rig):
    backend = rig.backend
    rig.hold()
    event = backend.record(backend.current_stream(0))
    assert not backend.query(event)
    rig.release()
    backend.synchronize(event)
    assert backend.query(event)


def test_wait_orders_one_stream_after_another(rig):
    backend = rig.backend
    first, second = backend.new_stream(0), backend.new_stream(0)
    x = rig.tensor([0.0])
    backend.order(first, backend.current_stream(0))
    with _device.placed(first):
        rig.hold()
        x.fill_(7)
    backend.wait(second, backend.record(first))
    after = backend.record(second)
    assert not backend.query(after)
    rig.release()
    with _device.placed(second):
        assert x.item() == 7


def test_a_wait_outlives_the_lease_of_its_event(rig):
    backend = rig.backend
    first, second, idle = (backend.new_stream(0) for _ in range(3))
    with _device.placed(first):
        rig.hold()
    backend.order(second, first)
    backend.record(idle)
    assert not backend.query(backend.record(second))


def test_placement_is_per_thread_and_restores(rig):
    backend = rig.backend
    default, side, seen = backend.placement(), backend.new_stream(0), []
    with _device.placed(side):
        assert backend.current_stream(0) == side
        thread = threading.Thread(target=lambda: seen.append(backend.placement()))
        thread.start()
        thread.join()
        backend.place(None)
        assert backend.placement() == default
    assert seen == [default]


def test_kept_memory_is_not_reused_early(rig):
    backend = rig.backend
    side = backend.new_stream(0)
    source, target = rig.tensor([5.0]), rig.tensor([0.0])
    backend.order(side, backend.current_stream(0))
    with _device.placed(side):
        rig.hold()
        target.copy_(source)
    backend.record_stream(source, side)
    del source
    others = [rig.tensor([9.0]) for _ in range(2)]
    rig.release()
    backend.order(backend.current_stream(0), side)
    assert (target.item(), others[0].item()) == (5, 9)


def test_a_copy_to_pinned_memory_lands_with_its_event(rig):
    backend = rig.backend
    source, pinned = rig.tensor([3.0]), backend.pinned(4).view(torch.float32).fill_(0)
    rig.hold()
    pinned.copy_(source, non_blocking=True)
    event = backend.record(backend.current_stream(0))
    assert pinned.item() == 0
    rig.release()
    backend.synchronize(event)
    assert pinned.item() == 3


def test_copy_bytes_runs_on_the_given_stream(rig):
    backend = rig.backend
    source, target = rig.tensor([1.0, 2.0, 3.0]), rig.tensor([0.0, 0.0])
    side = backend.new_stream(0)
    backend.order(side, backend.current_stream(0))
    with backend.placed(side):
        rig.hold()
        source.mul_(2)
    backend.copy_bytes(target, 4, source, 8, 12, side)
    rig.release()
    backend.order(backend.current_stream(0), side)
    assert target.tolist() == [0, 6]


def test_an_upload_writes_its_range_and_no_more(rig):
    backend = rig.backend
    source, stream = backend.pinned(1 << 16), backend.current_stream(0)
    source.copy_(torch.arange(1 << 16) % 251 + 1)
    for nbytes in 1, 2, 3, 1025, 32766, 32767, 32768:
        target = backend.empty(nbytes + 4, 0).zero_()
        backend.upload(target, 3, source, 5, 5 + nbytes, stream)
        assert target.tolist() == [0, 0, 0, *source[5 : 5 + nbytes].tolist(), 0]


def test_device_of(rig):
    assert rig.backend.device_of(rig.tensor([1.0])) == 0
    assert rig.backend.device_of(rig.backend.empty(8, 0)) == 0
    assert rig.backend.device_of(torch.ones(1)) is None
    assert rig.backend.device_of("text") is None


def test_spellings_of_a_device(rig):
    backend = rig.backend
    assert [backend.index(each) for each in (0, rig.device, backend.type.upper())] == [0, 0, 0]
    assert backend.index("cpu") is None
    with pytest.raises(ValueError, match="device 99"):
        backend.index(99)


def test_shared_memory_is_the_same_memory_or_refused(rig):
    backend = rig.backend
    if backend.name not in ("cupy", "simulated"):
        with pytest.raises(OSError, match="can't share"):
            backend.share(16, 0)
        return
    memory, handle = backend.share(16, 0)
    memory.fill_(4)
    assert backend.attach(handle).tolist() == [4] * 16
    with pytest.raises(OSError):
        backend.attach(b"nonsense")


def test_shared_memory_ends_with_its_last_view(rig):
    backend = rig.backend
    if backend.name not in ("cupy", "simulated"):
        pytest.skip("the backend can't share memory")
    memory, handle = backend.share(16, 0)
    memory.fill_(4)
    view = backend.attach(handle)[1:]
    del memory
    assert backend.attach(handle).tolist() == [4] * 16
    del view
    with pytest.raises(OSError):
        backend.attach(handle)


def test_shared_memory_that_is_being_freed_is_not_revived(sim_devices):
    """torch 2.9 destroys a storage's Python object last. `dying` holds that moment open."""
    memory, handle = sim_devices.share(16, 0)
    dying = StorageWeakRef(memory.untyped_storage())
    del memory
    assert dying.expired()
    with pytest.raises(OSError):
        sim_devices.attach(handle)


def test_the_host_backend_has_nothing_pending():
    backend = _device.HostBackend()
    assert (backend.device_count(), backend.placement()) == (0, None)
    with pytest.raises(ValueError, match="cuda"):
        backend.index("cuda")

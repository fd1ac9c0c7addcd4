"""Process groups with the habits of NCCL and of XLA, whose bytes travel through Gloo."""

import functools
from types import SimpleNamespace

import torch
import torch.distributed as dist

from aiotensor import _device
from aiotensor._internals.tensor_subclass import plain


class Relay(dist.ProcessGroup):
    """Takes the tensors of one type of device, and refuses all others."""

    kind: str

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    @classmethod
    def register(cls):
        dist.Backend.register_backend(cls.__name__, cls, devices=cls.kind)
        return cls.__name__.lower()

    def getBackendName(self):
        return type(self).__name__.lower()

    def _set_group_name(self, name):
        self._name = name

    @property
    def group_name(self):
        return self._name

    def _relay(self, name, writes_first, *args):
        tensors = _flat([arg for arg in args if isinstance(arg, list)])
        for tensor in tensors:
            if tensor.device.type != self.kind:
                raise RuntimeError(f"this backend takes no tensor on {tensor.device}")

        def exchange(to_host):
            hosted = _map(to_host, list(args))
            getattr(self.gloo, name)(*hosted).wait()
            return _flat(hosted[0])

        return self._run(exchange, tensors, _flat(args[0]) if writes_first else [])

    allreduce = functools.partialmethod(_relay, "allreduce", True)
    broadcast = functools.partialmethod(_relay, "broadcast", True)
    reduce = functools.partialmethod(_relay, "reduce", True)
    allgather = functools.partialmethod(_relay, "allgather", True)
    gather = functools.partialmethod(_relay, "gather", True)
    scatter = functools.partialmethod(_relay, "scatter", True)
    reduce_scatter = functools.partialmethod(_relay, "reduce_scatter", True)
    send = functools.partialmethod(_relay, "send", False)
    recv = functools.partialmethod(_relay, "recv", True)


def _map(fn, value):
    if isinstance(value, list):
        return [_map(fn, item) for item in value]
    return fn(value) if isinstance(value, torch.Tensor) else value


def _flat(value):
    return [t for item in value for t in _flat(item)] if isinstance(value, list) else [value]


class Lazy(Relay):
    """A work is born complete, and the exchange happens only when this rank reads a tensor back."""

    kind = "lazy"

    def __init__(self, *args):
        super().__init__(*args)
        self._pending = []
        self._cpu = torch.Tensor.cpu
        self._cat = torch.cat
        torch.Tensor.cpu = lambda tensor: self._read(tensor)
        torch.cat = self._cat_later

    def _run(self, exchange, tensors, written):
        self._pending.append((exchange, written))
        born = torch.futures.Future()
        born.set_result(written)
        return torch._C._distributed_c10d._create_work_from_future(born)

    def _cat_later(self, tensors):
        result = self._cat(tensors)
        result.later = lambda: self._cat(tensors)
        return result

    def _read(self, tensor):
        while self._pending:
            exchange, written = self._pending.pop(0)
            for target, source in zip(written, exchange(self._cpu), strict=True):
                target.copy_(source.to("lazy"))
        return self._cpu(tensor.later() if hasattr(tensor, "later") else tensor)


class Kernel(dist.Work):
    """As NCCL's work: its future is done at once, and a verdict comes only with a failure."""

    def __init__(self, event, written):
        super().__init__()
        self._event, self._written = event, written
        self.verdict = torch.futures.Future()

    def get_future(self):
        born = torch.futures.Future()
        born.set_result(self._written)
        return born

    def get_future_result(self):
        return self.verdict

    def is_completed(self):
        return _device.backend.query(self._event)

    def block_current_stream(self):
        _device.backend.wait(_device.backend.current_stream(self._event.device), self._event)

    def wait(self, timeout=None):
        self.block_current_stream()


class Communicator:
    """What NCCL's backend tells of its group."""

    def __init__(self):
        self.aborted, self.error = False, 0

    def get_error(self):
        return SimpleNamespace(value=self.error)

    def _comm_ptr(self):
        if self.aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        return 1


class Kernels(Relay):
    """Each collective is a kernel on the group's own simulated stream."""

    kind = "privateuseone"

    def __init__(self, *args):
        super().__init__(*args)
        self.works = []
        self.stream = _device.backend.stream(_device.backend.current_device())

    def _run(self, exchange, tensors, written):
        sim, device = _device.backend, self.stream.key[1]
        assert {tensor.device.index for tensor in tensors} == {device}
        exchange(plain)
        sim.order(self.stream.key, sim.current_stream(device))
        with sim.use(self.stream):
            sim.launch(device, tensors, written)
        self.works = [Kernel(self.stream.record_event(), written)]
        return self.works[0]

"""The interface that every device backend implements, and the backend for no device."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn, TypeAlias

import torch

Stream: TypeAlias = tuple[int, int, int]
"""A stream as torch names it inside: its id, its device's index, its device's type."""

Placement: TypeAlias = tuple[int, tuple[Stream, ...]] | None
"""The current device and each device's current stream. None: no device is in use yet."""

Event: TypeAlias = Any
"""A recorded event. Only the backend that made it can look inside."""


class Backend(ABC):
    """Devices, streams, events and memory. Any thread may call any method."""

    name: str
    type: str
    """The `torch.device` type of this backend's devices."""

    # Where work goes

    @abstractmethod
    def device_count(self) -> int:
        """How many devices there are. Creates no device context."""

    @abstractmethod
    def placement(self) -> Placement:
        """This thread's device and streams. Cheap, and creates no device context."""

    @abstractmethod
    def place(self, placement: Placement) -> None:
        """Make `placement` current on this thread. None means device 0 and default streams."""

    @abstractmethod
    def current_device(self) -> int:
        """This thread's device. Puts the backend in use."""

    @abstractmethod
    def current_stream(self, device: int) -> Stream:
        """This thread's stream on `device`. Puts the backend in use."""

    @abstractmethod
    def side_stream(self, device: int) -> Stream:
        """A stream from a round-robin pool: other work may be on it."""

    @abstractmethod
    def public_stream(self, stream: Stream) -> Any:
        """The stream object that users know."""

    def working_streams(self, device: int, arrays: list[Any]) -> list[Stream]:
        """The streams on which this thread's work on `arrays` is enqueued."""
        return [self.current_stream(device)]

    # Events

    @abstractmethod
    def record(self, stream: Stream) -> Event:
        """Lease an event, and record it on `stream`."""

    @abstractmethod
    def query(self, event: Event) -> bool:
        """Whether `event` has fired. Raises `DeviceError` after a fault."""

    @abstractmethod
    def synchronize(self, event: Event) -> None:
        """Block this thread until `event` fires. Raises `DeviceError` after a fault."""

    @abstractmethod
    def wait(self, stream: Stream, event: Event) -> None:
        """Order later work on `stream` after `event`."""

    def recycle(self, event: Event) -> None:  # noqa: B027
        """End the lease of `event`. Waits that are already enqueued still hold."""

    def polling(self) -> AbstractContextManager[object]:
        """Inside this, queries and allocations leave other threads' graph captures intact."""
        return nullcontext()

    def order(self, later: Stream, earlier: Stream) -> None:
        """Order later work on `later` after what is now enqueued on `earlier`."""
        if later != earlier:
            event = self.record(earlier)
            self.wait(later, event)
            self.recycle(event)

    def adopt(self, source: object) -> tuple[int, Event] | None:
        """The device and an event for a user's event or stream; None if `source` is neither."""
        return None

    # Memory

    @abstractmethod
    def device_of(self, array: Any) -> int | None:
        """The index of the device that holds a tensor or array; None if it is not one of ours."""

    @abstractmethod
    def keep(self, array: Any, stream: Stream) -> None:
        """Once `array` is freed, hold back its memory until work on `stream` is past that point."""

    def empty(self, nbytes: int, device: int) -> torch.Tensor:
        """Flat uint8 device memory that belongs to the current stream."""
        return torch.empty(nbytes, dtype=torch.uint8, device=torch.device(self.type, device))

    def pinned(self, nbytes: int) -> torch.Tensor:
        """Flat uint8 page-locked host memory. A size not seen before may block for a while."""
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def share(self, nbytes: int, device: int) -> tuple[torch.Tensor, bytes]:
        """Flat uint8 device memory, and a handle by which another process can `attach` it.

        The memory is freed with the tensor's last view. This may block behind running kernels.
        Raises `OSError` if no such memory can be had.
        """
        raise OSError(f"the {self.name} backend can't share device memory")

    def attach(self, handle: bytes) -> torch.Tensor:
        """The memory behind a handle from `share`, mapped until the tensor's last view is freed.

        This may block behind running kernels. Raises `OSError` if it can't be mapped here.
        """
        raise OSError(f"the {self.name} backend can't map shared device memory")


class HostBackend(Backend):
    """No device: nothing is ever pending."""

    name = "host"
    type = "cpu"

    def device_count(self) -> int:
        return 0

    def placement(self) -> Placement:
        return None

    def place(self, placement: Placement) -> None:
        pass

    def device_of(self, array: Any) -> int | None:
        return None

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("this process has no accelerator")

    current_device = current_stream = side_stream = public_stream = _refuse
    record = query = synchronize = wait = keep = _refuse

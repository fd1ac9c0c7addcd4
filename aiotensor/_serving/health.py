"""Whether a serving process can still use its devices."""

import logging
import os

import torch

from aiotensor import _device
from aiotensor._errors import DeviceError


def devices_work() -> bool:
    """A fault fails every later call to its device, so one on an idle stream shows it."""
    backend = _device.backend
    if backend.placement() is None:
        return True
    try:
        with backend.polling():
            for device in backend.active_devices():
                backend.query(backend.record(backend.copy_stream(device)))
    except (DeviceError, torch.AcceleratorError) as error:
        logging.getLogger("aiotensor").error("process %d stops serving: %s", os.getpid(), error)
        return False
    except RuntimeError:  # This thread is capturing a graph.
        pass
    return True

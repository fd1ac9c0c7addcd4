"""Whether a serving process can still use its devices."""

import logging
import os

from aiotensor import _device
from aiotensor._errors import DeviceError


def devices_work() -> bool:
    """False, with the cause logged, once a device has faulted."""
    try:
        _device.backend.check()
    except DeviceError as error:
        logging.getLogger("aiotensor").error("process %d stops serving: %s", os.getpid(), error)
        return False
    return True

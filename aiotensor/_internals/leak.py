"""The one deliberate leak: after a device fault, no tensor that is alive is ever freed.

Freeing memory that another stream has used (`record_stream`) makes torch's allocator record an
event. On a device that has faulted, that fails inside a destructor, and torch aborts the process.
The process should live to fail its calls with the cause, and the device's memory is lost anyway.

The extra reference is one that nothing owns. A list of the tensors would not do, since the
interpreter clears it at exit, which would then abort.
"""

import ctypes
import gc

import torch

from aiotensor._internals import startup_check


def leak_all_tensors() -> None:
    """Host tensors too: pinned memory records events as well, and a wrapper may hold any tensor."""
    gc.unfreeze()  # `get_objects` passes over frozen objects.
    for each in gc.get_objects():
        if issubclass(type(each), torch.Tensor):  # `isinstance` might run a proxy's own code.
            _add_reference(ctypes.py_object(each))


with startup_check("CPython's reference counts"):
    _add_reference = ctypes.pythonapi.Py_IncRef

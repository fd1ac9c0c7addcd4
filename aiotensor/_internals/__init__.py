"""Private calls into torch, CuPy, asyncio and libc.

Any release of those libraries may change what they have not promised. So such calls live here and
nowhere else. Each says what it buys, and each module tries its calls when it is imported: a release
that has changed one fails at start-up, and not with a wrong answer later. That check is why the
package has no upper bound on torch.
"""

import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from aiotensor._errors import AiotensorError


@contextmanager
def startup_check(what: str) -> Iterator[None]:
    """Turn any error in the block into one that names `what` and the releases in use."""
    try:
        yield
    except Exception as error:
        raise AiotensorError(
            f"aiotensor does not support torch {torch.__version__} on Python "
            f"{platform.python_version()}: the check of {what} failed ({error!r}). Upgrade "
            "aiotensor, or use a release that its README lists."
        ) from error

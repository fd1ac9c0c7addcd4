"""Whether a copy-on-write mapping has been written, from Linux's `/proc/self/pagemap`.

An unwritten one still shows its file, and can be used again without a fault for each page. Reading
the map takes about 0.5 ms for 64 MiB. Its format is in the kernel's `admin-guide/mm/pagemap.rst`.
"""

import mmap

import numpy as np

_PRESENT, _SWAPPED = 4, 2
"""Of the top three bits of a page's 8 bytes. The third is set if the page is the file's own."""


def has_private_pages(address: int, size: int) -> bool | None:
    """None where the system does not tell."""
    length = size // mmap.PAGESIZE * 8
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            file.seek(address // mmap.PAGESIZE * 8)
            entries = file.read(length)
    except OSError:
        return None
    if len(entries) != length:
        return None
    flags = np.frombuffer(entries, np.uint64) >> np.uint64(61)
    return bool(((flags == _PRESENT) | (flags == _SWAPPED)).any())

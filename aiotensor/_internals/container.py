"""How much memory this process may use before the kernel ends it.

In a container that is its cgroup's limit, which may be far below what the machine has, and which
no call of Python or libc reports. The limit may be set on any ancestor of the process's own cgroup.
A container often sees its own cgroup as the root, while `/proc` gives the host's path to it, so
directories on that path that don't exist are passed over.
"""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath


@cache
def container_memory(root: Path = Path("/")) -> int:
    """Bytes: the least of the machine's memory and the limits of this process's cgroups."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in _limit_files(root):
        with suppress(OSError, ValueError):  # Version 2 writes "max" for no limit.
            limits.append(int(file.read_text()))
    return min(limit for limit in limits if limit > 0)


def _limit_files(root: Path) -> list[Path]:
    try:
        lines = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        return []
    files, mount = [], root / "sys/fs/cgroup"
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        own = PurePosixPath(path.lstrip("/"))
        for group in own, *own.parents:
            if not controllers:
                files += [mount / group / "memory.max", mount / group / "memory.high"]
            elif "memory" in controllers.split(","):
                files.append(mount / "memory" / group / "memory.limit_in_bytes")
    return files

"""The C allocator's settings for a process that trains."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Let each step reuse the last one's memory. This holds for the whole process, for good.

    By default glibc hands large blocks back to the system, and each step then pays a page fault
    for every 4 KB of its maps. Other C libraries are left as they are.
    """
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(M_MMAP_MAX, 0)
        library.mallopt(M_TRIM_THRESHOLD, 2**30)

"""Tunes glibc's memory allocator for training and inference on a CPU."""

import ctypes
import mmap
import os
import platform
import time

# Parameters of `mallopt`, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
M_ARENA_MAX = -8

MAX_HUGE_PAGE_BYTES = 8 << 30
MIN_MONITORED_TEMP_BYTES = 200_000_000
FREE_TIMEOUT_MILLISECONDS = 100
ALIGNMENT_BYTES = 256
"""An upper bound on the padding that glibc adds to align one of XLA's buffers."""
_tuned_libc: ctypes.CDLL | None = None
"""glibc, after `disable_heap_trimming`. While it is None, the host program's heap is untouched."""


def _load_glibc() -> ctypes.CDLL | None:
    """Returns the process's C library if it is glibc, and otherwise None."""
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def disable_heap_trimming() -> None:
    """Makes glibc keep freed memory for reuse. Call it before any thread starts.

    XLA allocates gigabytes of temporary buffers for each step. By default glibc returns them to
    the operating system every time, and page faults take a third of the step.
    """
    global _tuned_libc
    libc = _load_glibc()
    if libc is None:
        return
    _tuned_libc = libc
    libc.malloc.restype = ctypes.c_void_p
    for parameter, value in ((M_MMAP_MAX, 0), (M_ARENA_MAX, 1), (M_TRIM_THRESHOLD, -1)):
        libc.mallopt(parameter, value)


def enable_huge_pages() -> None:
    """Grows the heap that `disable_heap_trimming` retains, and requests huge pages for it.

    This only reserves address space: physical memory is committed on first use.
    """
    libc = _tuned_libc
    if libc is None:
        return
    size = min(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2, MAX_HUGE_PAGE_BYTES)
    if address := libc.malloc(ctypes.c_size_t(size)):
        page_address = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        libc.madvise(page_address, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))


def trim_heap() -> None:
    """Returns free heap memory to the operating system.

    Call it between workloads, whose temporary buffers differ in size and so would accumulate.
    """
    if _tuned_libc is not None:
        _tuned_libc.malloc_trim(0)
        enable_huge_pages()


class HeapMonitor:
    """A guard that keeps the memory use of a loop of equal steps near that of its first step.

    XLA frees a step's temporary buffer shortly after the results are ready, and a small allocation
    may then fragment the freed range. In either case the next step's buffer gets another address,
    and the heap would retain both.
    """

    def __init__(self) -> None:
        self._address_by_size: dict[int, int] = {}

    def wait_or_trim_heap(self, temp_bytes: int) -> None:
        """Polls until `malloc(temp_bytes)` returns an address near the previous one.

        After `FREE_TIMEOUT_MILLISECONDS`, it calls `trim_heap` instead.
        """
        libc = _tuned_libc
        if libc is None or temp_bytes < MIN_MONITORED_TEMP_BYTES:
            return
        max_distance = temp_bytes // 8
        for _ in range(FREE_TIMEOUT_MILLISECONDS):
            address = libc.malloc(ctypes.c_size_t(temp_bytes + ALIGNMENT_BYTES)) or 0
            libc.free(ctypes.c_void_p(address))
            if abs(address - self._address_by_size.get(temp_bytes, address)) < max_distance:
                break
            time.sleep(0.001)
        else:
            trim_heap()
        self._address_by_size[temp_bytes] = address

"""Tests the tuning of glibc's allocator, in a subprocess with a fresh heap."""

import platform
import subprocess
import sys

import pytest

TWO_STEP_SCRIPT = """
import mmap
import numpy as np
from lgffn_jax.system import allocator

def get_resident_bytes():
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

allocator.disable_heap_trimming()
monitor = allocator.HeapMonitor()
baseline_bytes = get_resident_bytes()
temp_bytes = 300_000_000

monitor.wait_or_trim_heap(temp_bytes)
temp_buffer = np.ones(temp_bytes, np.uint8)
heap_top_buffer = np.ones(10_000_000, np.uint8)
del temp_buffer
retained_bytes = get_resident_bytes() - baseline_bytes

fragmenting_buffer = np.ones(10_000_000, np.uint8)  # It takes part of the freed range.
monitor.wait_or_trim_heap(temp_bytes)
temp_buffer = np.ones(temp_bytes, np.uint8)
print(retained_bytes, get_resident_bytes() - baseline_bytes)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc's heap is tuned")
def test_heap_retains_exactly_one_temp_buffer_between_steps():
    stdout = subprocess.check_output([sys.executable, "-c", TWO_STEP_SCRIPT], text=True)
    retained_bytes, second_step_bytes = map(int, stdout.split())
    assert retained_bytes > 280e6
    assert second_step_bytes < 400e6

"""Time, peak memory and the arithmetic floor of one call. Peak memory is read from Linux's /proc."""

import ctypes
import gc
import re
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import pyarrow
import torch
from harness import seconds, side_by_side
from torch.utils.flop_counter import FlopCounterMode

# A child's `ru_maxrss` would start from this process's, so the child reports its own peak.
_REPORT_PEAK = "import atexit, sys; atexit.register(lambda: sys.stderr.write(open('/proc/self/status').read()))\n"


def _megabytes(field, status):
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1000


def in_process(work):
    """Seconds, and the megabytes that the call adds at its peak. A call under a second is the median of three more."""
    gc.collect()
    pyarrow.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _megabytes("VmRSS", Path("/proc/self/status").read_text())
    took = seconds(work)
    added = _megabytes("VmHWM", Path("/proc/self/status").read_text()) - before
    return {"s": took if took > 1 else side_by_side({"again": work}, 3)["again"], "MB": added}


def in_new_python(code):
    """Seconds from start to exit, and the whole process's peak megabytes."""
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", _REPORT_PEAK + code], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr)
    return {"s": time.perf_counter() - started, "MB": _megabytes("VmHWM", done.stderr)}


def command(*arguments):
    return in_new_python(f"from pyro_ehr.cli import main; sys.exit(main({list(map(str, arguments))}))")


@cache
def _peak_rate():
    matrix = torch.randn(1024, 1024)
    return 2 * 1024**3 / side_by_side({"product": lambda: matrix @ matrix}, 9)["product"]


def products_alone(work):
    """The seconds that the call's matrix products would take at the rate of one large product."""

    def in_place(_, left, right, **__):
        return 2 * left[0] * left[1] * left[2] * right[2]

    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.baddbmm_: in_place}) as counter:
        work()
    return counter.get_total_flops() / _peak_rate()

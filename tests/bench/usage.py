"""What a process has used. It needs Linux, for /proc."""

import os
import re
import resource
import time
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    wall: float  # seconds
    cpu: float


def cpu_seconds(pid):
    """Without its children's."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_mb(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def cost_of(site, *command):
    """Of one `mvt-stream` command, from its start to its end."""

    def so_far():
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), used.ru_utime + used.ru_stime

    before = so_far()
    site.run(*command)
    return Cost(*(end - start for start, end in zip(before, so_far(), strict=True)))

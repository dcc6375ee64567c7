"""How many cores this process can keep busy."""

import os
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores in the affinity mask, or the whole cores in the cgroup's quota if those are fewer.

    A core's second hardware thread adds no arithmetic, and threads beyond a quota are stopped in mid-task.
    """
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {_read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    return max(1, min([len(cores), *_quotas(root)]))


def _quotas(root: Path) -> list[int]:
    """The limits of this process's cgroups and all their parents, in either version of the interface."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents)):
            version_1 = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
            quota, period = _read(folder / "cpu.max").split() or version_1
            if quota.isdigit() and period.isdigit():
                quotas.append(int(quota) // int(period))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

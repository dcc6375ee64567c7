"""How many threads the C++ kernels start, given what the system says of its cores."""

import os

import pytest

from pallas_kernels.native.cores import usable_cores

GROUPS, MINE = "sys/fs/cgroup", "proc/self/cgroup"
SIBLINGS = {f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)}
VERSION_1 = {MINE: "3:memory:/a\n2:cpu,cpuacct:/a", f"{GROUPS}/cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        (SIBLINGS, 4),
        ({MINE: "0::/", f"{GROUPS}/cpu.max": "max 100000"}, 8),
        ({MINE: "0::/a/b", f"{GROUPS}/a/b/cpu.max": "600000 100000", f"{GROUPS}/a/cpu.max": "250000 100000"}, 2),
        ({MINE: "0::/", f"{GROUPS}/cpu.max": "50000 100000"}, 1),
        (VERSION_1 | {f"{GROUPS}/cpu,cpuacct/cpu.cfs_quota_us": "300000"}, 3),
        (VERSION_1 | {f"{GROUPS}/cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 8),
    ],
    ids=["plain", "hyperthreads", "no quota", "a parent's quota", "half a core", "version 1", "version 1, no quota"],
)
def test_threads_are_limited_by_physical_cores_and_quotas(monkeypatch, tmp_path, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores

"""The size of the thread pool under a CPU quota, on folders laid out like /proc and /sys."""

import os

import pytest

from amp.backends.cpu import cores, runtime

V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw,nsdelegate"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Return a function that sets up a 16-core host, and returns the number of threads there."""
    monkeypatch.setattr(cores, "PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    for name in ("AMP_NUM_THREADS", "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        monkeypatch.delenv(name, raising=False)

    def threads(system, membership, limits, root="/", launcher=None):
        mounts = [
            "22 1 8:1 / / rw,relatime - ext4 /dev/sda1 rw",
            rf"37 22 0:33 {root} {tmp_path}/control\040groups rw,relatime shared:9 - {system}",
        ]
        files = {f"control groups/{name}": text for name, text in limits.items()}
        files["self/mountinfo"] = "\n".join(mounts)
        files["self/cgroup"] = membership
        files[f"{os.getppid()}/cgroup"] = launcher or membership
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return runtime.thread_count()

    return threads


@pytest.mark.parametrize(
    ("limit", "threads"),
    [
        ("200000 100000", 2),
        ("250000 100000", 3),
        ("10000 100000", 1),
        ("200000 50000", 4),
        ("6400000 100000", 16),
        ("max 100000", 16),
        ("", 16),
        ("100000 0", 16),
    ],
)
def test_a_container_gets_its_quota_rounded_up(host, limit, threads):
    assert host(V2, "0::/", {"cpu.max": limit}) == threads


@pytest.mark.parametrize(("quota", "threads"), [("300000", 3), ("-1", 16)])
def test_version_1_is_read_where_a_container_mounts_its_own_group(host, quota, threads):
    membership = "5:cpuset:/other\n4:cpu,cpuacct:/docker/a:1\n0::/"
    limits = {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": "100000"}
    assert host(V1, membership, limits, root="/docker/a:1") == threads


@pytest.mark.parametrize(("outer", "inner", "threads"), [(4, 8, 4), (8, 2, 2)])
def test_the_tightest_of_nested_groups_holds(host, outer, inner, threads):
    limits = {"a/cpu.max": f"{outer}000 1000", "a/b/c/cpu.max": f"{inner}000 1000"}
    assert host(V2, "0::/a/b/c/d", limits | {"a/sibling/cpu.max": "1000 1000"}) == threads


@pytest.mark.parametrize(
    ("membership", "root"), [("0::/../b", "/"), ("0::/b", "/a"), ("nonsense", "/")]
)
def test_the_quota_of_another_group_is_ignored(host, membership, root):
    assert host(V2, membership, {"cpu.max": "1000 1000"}, root=root) == 16


@pytest.mark.parametrize(("own", "threads"), [("max", 4), ("2000", 2)])
def test_ranks_share_the_quota_of_their_launcher_but_not_their_own(host, monkeypatch, own, threads):
    monkeypatch.setenv("MPI_LOCALNRANKS", "3")
    limits = {"job/cpu.max": "12000 1000", "job/rank/cpu.max": f"{own} 1000"}
    assert host(V2, "0::/job/rank", limits, launcher="0::/job") == threads


def test_the_setting_overrides_the_quota(host, monkeypatch):
    monkeypatch.setenv("AMP_NUM_THREADS", "5")
    assert host(V2, "0::/", {"cpu.max": "1000 1000"}) == 5

import pytest

from migx import machine


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        ("0::/a/b/c", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000", "a/b/c/cpu.max": "800000 100000"}),
        ("0::/outside/container", {"cpu.max": "300000 100000"}),
        (
            "4:memory:/other\n1:cpu,cpuacct:/a/b\n0::/",
            {"cpu/a/cpu.cfs_quota_us": "300000", "cpu/a/cpu.cfs_period_us": "100000"}
            | {"cpu/a/b/cpu.cfs_quota_us": "-1", "cpu/a/b/cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_smallest_limit_of_nested_cgroups_applies(memberships, files, tmp_path, monkeypatch):
    memory_file = "memory/other/memory.limit_in_bytes" if "memory" in memberships else "memory.max"
    for name, text in (files | {"memberships": memberships, memory_file: "12345"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUP_ROOT", str(tmp_path))
    monkeypatch.setattr(machine, "_CGROUP_MEMBERSHIPS", str(tmp_path / "memberships"))
    assert (machine.read_cpu_quota(), machine.get_memory_bytes.__wrapped__()) == (3, 12345)

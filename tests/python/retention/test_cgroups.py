"""A node sizes itself by the lowest limit of its control group and of those above it."""

import os
import subprocess

import pytest
import tomllib

from support import BINARY, on_devices

GIB = 2**30
PRIVATELY = ["unshare", "--map-root-user", "--mount"]
# The shell's own process becomes the command, so what covers its /proc file stays in force.
COVER = 'mount --bind tree /sys/fs/cgroup && mount --bind own /proc/$$/cgroup && exec "$@"'

pytestmark = pytest.mark.skipif(
    subprocess.run([*PRIVATELY, "true"], capture_output=True).returncode != 0,
    reason="needs a mount namespace",
)


@pytest.fixture
def node_in(tmp_path, config_file):
    """Gives the node's settings, as `embank check` sees them among those files of cgroups."""

    def check(own, files):
        (tmp_path / "own").write_text(own + "\n")
        for name, text in files.items():
            (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "tree" / name).write_text(f"{text}\n")
        config = config_file(on_devices("cpu"))
        command = [*PRIVATELY, "sh", "-c", COVER, "sh", BINARY, "check", config]
        return tomllib.loads(subprocess.check_output(command, cwd=tmp_path, text=True))["node"][0]

    return check


def version_1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": 50000}


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/c/cpu.max": "1000 100000"}, 2),
        ("2:cpu,cpuacct:/a/b\n0::/", version_1("a/b", 50000), 1),
        ("2:cpu,cpuacct:/a/b", version_1("a", 20000) | version_1("a/b", -1), 1),
        ("2:cpu,cpuacct:/docker/unseen", version_1("", 20000), 1),
        ("3:cpuset:/c\n2:cpu:/a", version_1("a", 100000) | version_1("c", 1000), 2),
    ],
)
def test_cpu_quotas(node_in, own, files, cores):
    assert node_in(own, files)["shards"] == cores


@pytest.mark.parametrize("group", ["a", "a/b"])
def test_memory_high_counts_like_memory_max(node_in, group):
    by_max = node_in("0::/a/b", {"a/b/memory.max": GIB, "a/b/memory.high": "max"})
    by_high = node_in("0::/a/b", {"a/b/memory.max": 2 * GIB, f"{group}/memory.high": GIB})
    assert by_high["memory"] == by_max["memory"]

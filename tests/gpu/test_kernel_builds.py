"""Tests that rebuild the kernels: with a barrier or an atomic taken out, and for a bare machine."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("EMBANK_BUILD", "build/release")
KERNELS = ROOT / "gpu" / "kernels"
SUITE = "tests/gpu/gpu-tests"

# Not HostAtomic: its other side is the host, which the emulation does not watch.
SYNCHRONISATION = re.compile(r"__syncthreads\(\);|\bAtomic<[^>]+>(?=\()|\bBlockAtomic(?=\()")

NOT_ATOMIC = """
template <class T>
struct Plain {
  explicit Plain(T& value) : value(value) {}
  T load(int) { return value; }
  void store(T wanted, int) { value = wanted; }
  T fetch_add(T more, int) { return (value += more) - more; }
  T fetch_sub(T less, int) { return (value -= less) + less; }
  void fetch_and(T mask, int) { value &= mask; }
  bool compare_exchange_strong(T& expected, T wanted, int) {
    if (value == expected) return value = wanted, true;
    return expected = value, false;
  }
  T& value;
};
"""

# Which threads meet depends on the salt, so with a random one a fault could go unseen in one run.
FIXED_SALT = """
#include <cstdint>
namespace embank {
std::uint64_t process_salt() { return 1; }
}
"""


def sites():
    for path in sorted(KERNELS.glob("*.cu*")):
        source = path.read_text()
        for match in SYNCHRONISATION.finditer(source):
            line = source.count("\n", 0, match.start()) + 1
            yield pytest.param(path, match, id=f"{path.name}:{line}")


def run(*command, **options):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, **options)


def must_run(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def suite_with(path, source, folder):
    """The emulated suite, linked with the kernels that `source` gives in place of `path`."""
    if not (BUILD / SUITE).exists():
        pytest.skip(f"needs {BUILD / SUITE}, which scripts/test builds")
    changed = folder / path.relative_to(ROOT)
    changed.parent.mkdir(parents=True)
    changed.write_text(source)
    (folder / "plain.h").write_text(NOT_ATOMIC + FIXED_SALT)
    unit = changed if path.suffix == ".cu" else ROOT / "tests/gpu/emulation/kernels.cpp"

    commands = json.loads((BUILD / "compile_commands.json").read_text())
    (entry,) = (each for each in commands if each["file"].endswith("emulation/kernels.cpp"))
    words = shlex.split(entry["command"])
    first = next(i for i, word in enumerate(words) if word.startswith("-I"))
    compiler, flags = words[:first], words[first : words.index("-MD")]
    own = [f"-I{folder}", "-include", folder / "plain.h"]
    kernels = folder / "kernels.o"
    must_run(*compiler, *own, *flags, "-xc++", "-c", unit, "-o", kernels, cwd=BUILD)

    link = shlex.split(must_run("ninja", "-t", "commands", "-s", SUITE, cwd=BUILD))
    at = link.index("-o") + 1
    link[at : at + 1] = [folder / "suite", kernels, "-Wl,--allow-multiple-definition"]
    must_run(*link, cwd=BUILD)
    return folder / "suite"


def test_the_kernels_have_barriers_and_atomics_to_take_out():
    found = [site.values[1].group() for site in sites()]
    assert found.count("__syncthreads();") >= 3
    assert len(found) >= 12


@pytest.mark.long
def test_the_rebuilt_suite_passes_when_nothing_is_taken_out(tmp_path):
    path = KERNELS / "index.cu"
    must_run(suite_with(path, path.read_text(), tmp_path), "--source-file=*batch_test.cpp")


@pytest.mark.long
@pytest.mark.parametrize(("path", "match"), list(sites()))
def test_the_suite_fails_without_it(path, match, tmp_path):
    without = "" if match.group().startswith("__sync") else "Plain"
    source = match.string[: match.start()] + without + match.string[match.end() :]
    result = run(suite_with(path, source, tmp_path), "--abort-after=1", timeout=300)
    assert result.returncode != 0
    assert "GPU emulation:" in result.stderr or "FAILURE" in result.stdout


def needs_nvcc():
    if run(ROOT / "gpu/find_toolkit.sh", "c++").returncode != 0:
        pytest.skip("needs the CUDA toolkit")


def test_gpu_check_says_so_and_fails_with_no_gpu():
    needs_nvcc()
    result = run(ROOT / "scripts/gpu-check", env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 1
    assert "no usable GPU" in result.stderr


def test_the_benchmark_runs_on_the_emulation():
    if not (BUILD / "bench/gpu-bench").exists():
        pytest.skip(f"needs {BUILD}/bench/gpu-bench, which scripts/test builds")
    assert "lookup and Adam" in must_run(BUILD / "bench/gpu-bench", 200, 15, 1)


@pytest.mark.long
def test_what_gpu_check_runs_builds_with_no_library(tmp_path):
    needs_nvcc()
    hidden = {**os.environ, "PKG_CONFIG": shutil.which("false")}
    must_run("meson", "setup", tmp_path, "-Dgpu_only=true", cwd=ROOT, env=hidden)
    must_run("ninja", "-C", tmp_path)
    headers = must_run("ninja", "-C", tmp_path, "-t", "deps")
    assert not re.search(r"/usr/include/(hwy|nlohmann|doctest|boost|caf|capnp|xxhash)", headers)
    result = run(tmp_path / SUITE, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 1
    assert re.search(r"^0 passed, \d\d failed$", result.stdout, re.MULTILINE)

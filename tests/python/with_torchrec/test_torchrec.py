"""Runs TorchRec itself, in the environment that `scripts/setup long` makes for FBGEMM."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

pytestmark = pytest.mark.long

HERE = Path(__file__).parent
PYTHON = ROOT / "build/fbgemm-venv/bin/python"


def beside_torchrec(module, *arguments):
    """The command that runs `module`. That environment's own PyTorch must come first."""
    paths = [str(HERE), *sys.path]
    run = f"runpy.run_module({module!r}, run_name='__main__')"
    script = f"import runpy, sys; sys.path += {paths!r}; {run}"
    return [PYTHON, "-c", script, *map(str, arguments)]


@pytest.mark.parametrize(
    "chosen",
    [
        [HERE / "torchrec_cases.py"],
        [HERE.parent / "frameworks/test_torch_collection.py", "-k", "keyed_jagged"],
    ],
    ids=["convert", "EmbeddingCollection"],
)
def test_the_cases(tmp_path, chosen):
    flags = "-q", "-m", "", "-p", "no:cacheprovider", "--basetemp", tmp_path / "cases"
    command = beside_torchrec("pytest", *flags, *chosen)
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("rule", "on_a_node"), [("adagrad", False), ("sgd", True)])
def test_dlrm_resumes_exactly_after_a_kill(tmp_path, serve, rule, on_a_node):
    def place(name):
        return serve(flags=["--data", tmp_path / name]).address if on_a_node else tmp_path / name

    def train(where, steps):
        command = beside_torchrec("dlrm_trainer", where, rule)
        return subprocess.check_output(command, input="\n" * steps, text=True, timeout=300).split()

    expected, where = train(place("whole"), 16), place("killed")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(beside_torchrec("dlrm_trainer", where, rule), **pipes) as process:
        try:
            # It dies in or after the step numbered 10, and its last save has 8 steps.
            print("\n" * 11, end="", file=process.stdin, flush=True)
            before = [word for _ in range(10) for word in process.stdout.readline().split()]
        finally:
            process.kill()
    assert before == expected[:20]
    assert train(where, 8) == expected[16:]


def test_the_benchmark_runs():
    flags = "--tables", "2", "--rows", "100", "--batch", "8", "--rounds", "1"
    command = [sys.executable, ROOT / "bench/torchrec_step.py", *flags]
    assert "speed against fused" in subprocess.check_output(command, text=True, timeout=300)

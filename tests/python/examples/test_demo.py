"""The demo as its user runs it, with real nodes."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from checks import within
from local_node import running_module
from matrix_factorisation.processes import running_nodes
from support import ROOT, shared_file

DEMO = [sys.executable, "-m", "matrix_factorisation"]
CAPTURED = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture(autouse=True)
def _examples_on_the_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples"), prepend=os.pathsep)


@pytest.fixture
def two_camps(tmp_path):
    """Each user likes either the even films or the odd ones. Film 0 is the most rated."""
    random = np.random.default_rng(0)
    pairs = [(u, f) for u in range(100) for f in range(30) if f == 0 or random.random() < 0.7]
    path = tmp_path / "my ratings.csv"
    path.write_text(
        "".join(f"u{u};é{f};{'4,5' if (u + f) % 2 else '1,5'}\n" for u, f in pairs), "utf-8"
    )
    return path


def run_demo(*arguments):
    done = subprocess.run([*DEMO, *arguments], timeout=300, **CAPTURED)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    return done


def scores(output):
    return {
        name: float(rmse) for name, rmse in re.findall(r"^  (\D+?) +(\d\.\d{4})$", output, re.M)
    }


def is_listening(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def node_addresses(output):
    return re.search(r"nodes? on (.+)", output)[1].split(", ")


def test_learns_a_planted_structure_and_stops_its_node(two_camps, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = run_demo("--data", two_camps, "--compare")
    rmse = scores(done.stdout)
    assert rmse["predicting the mean"] == pytest.approx(1.5, abs=0.02)
    assert rmse["embank"] < 0.2
    assert rmse["embank"] == pytest.approx(rmse["torch.nn.Embedding"], abs=0.02)
    film, *neighbours = map(int, re.findall(r"item \\xe9(\d+)", done.stdout))
    assert film == 0
    assert [neighbour % 2 for neighbour in neighbours] == [0] * 10
    assert "100%" in done.stderr
    assert not any(map(is_listening, node_addresses(done.stdout)))


def test_a_cluster_with_two_trainers_learns_what_one_process_does(tmp_path):
    # 1,025 ratings to train on: the second trainer's share of the last batch is empty.
    path = tmp_path / "ratings.csv"
    path.write_text("".join(f"{n // 30},{n % 31},{1 + n % 31 % 5}\n" for n in range(1138)))
    alone = scores(run_demo("--data", path).stdout)
    output = run_demo("--data", path, "--nodes", "3", "--trainers", "2").stdout
    assert scores(output) == pytest.approx(alone, abs=0.0002)
    assert alone["embank"] < alone["predicting the mean"] / 2
    assert [is_listening(address) for address in node_addresses(output)] == [False] * 3


@pytest.mark.long
@pytest.mark.parametrize(
    ("file", "mean", "reference"),
    [(None, 1.0535, 0.8704), ("data/movielens/ratings.csv.gz", 1.0399, 0.8389)],
)
def test_matches_torch_on_movielens(file, mean, reference):
    output = run_demo("--compare", *(["--data", shared_file(file)] if file else [])).stdout
    rmse = scores(output)
    assert rmse["predicting the mean"] == mean
    assert rmse["torch.nn.Embedding"] == pytest.approx(reference, abs=0.002)
    assert rmse["embank"] == pytest.approx(rmse["torch.nn.Embedding"], abs=0.005)
    assert ("item 356" if file else "The Empire Strikes Back") in output


@pytest.mark.long
@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGINT), (os.kill, signal.SIGTERM)],
    ids=["ctrl-c", "sigint", "sigterm"],
)
@pytest.mark.parametrize("layout", [[], ["--nodes=3", "--trainers=2"]], ids=["alone", "cluster"])
def test_a_signal_stops_every_process_with_no_traceback(two_camps, send, number, layout):
    command = [*DEMO, "--data", two_camps, "--epochs", "1000000", *layout]
    with subprocess.Popen(command, start_new_session=True, **CAPTURED) as demo:
        try:
            assert any(line.startswith("Started") for line in demo.stdout)
            assert demo.stderr.read(1)  # the progress bar has appeared
            send(demo.pid, number)
            _, errors = demo.communicate(timeout=30)
        finally:
            if demo.poll() is None:
                os.killpg(demo.pid, signal.SIGKILL)
    assert demo.returncode == 128 + number
    assert "Traceback" not in errors
    with pytest.raises(ProcessLookupError):
        os.killpg(demo.pid, 0)


def test_an_error_stops_the_node():
    with pytest.raises(ZeroDivisionError), running_nodes() as (address,):
        _ = is_listening(address) / 0
    assert not is_listening(address)


def test_a_child_that_hangs_is_given_up_and_killed(tmp_path, monkeypatch):
    deaf = executable(tmp_path / "python", "trap '' TERM; exec sleep 60")
    monkeypatch.setattr(sys, "executable", deaf)
    with (
        within(30),
        pytest.raises(SystemExit, match="It did not start"),
        running_module("It", patience=0.5) as ready_line,
    ):
        ready_line()


def test_a_node_that_does_not_start_is_quoted(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", executable(tmp_path / "python", "echo no ports >&2"))
    with pytest.raises(SystemExit, match=r"did not start\.\nno ports"), running_nodes():
        pass


def test_a_bad_file_gives_one_line(tmp_path):
    path = tmp_path / "bad.csv"
    path.write_text("user,item,rating\n1,2,good\n")
    done = subprocess.run([*DEMO, "--data", path], timeout=60, **CAPTURED)
    assert done.returncode == 1
    assert re.fullmatch(r"demo: .*bad\.csv: line 2: the rating 'good' .*\n", done.stderr)


def executable(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def script(tmp_path):
    """Runs scripts/demo from tmp_path, in a checkout whose setup and Python only echo."""
    root = tmp_path / "a checkout"
    executable(root / "scripts/setup", 'echo setup "$@"')
    executable(root / ".venv/bin/python", 'echo python "$@" in "$(pwd -P)"')
    shutil.copy(ROOT / "scripts/demo", root / "scripts")
    (root / "examples").symlink_to(ROOT / "examples")
    return lambda *arguments: subprocess.run(
        ["a checkout/scripts/demo", *arguments], cwd=tmp_path, timeout=60, **CAPTURED
    )


def test_the_script_sets_up_and_stays_in_the_callers_folder(script, two_camps):
    assert script("--data", two_camps.name).stdout.splitlines() == [
        "setup demo",
        f"python -m matrix_factorisation --data my ratings.csv in {two_camps.parent.resolve()}",
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "answer"),
    [
        (["--help"], 0, "--compare"),
        (["--data", "absent.csv"], 2, "there is no file"),
        (["--data", "."], 2, "is a folder"),
        (["--epochs", "0"], 2, "above 0"),
        (["--nodes", "0"], 2, "from 1 to 16"),
        (["--trainers", "two"], 2, "from 1 to 16"),
    ],
)
def test_the_script_answers_before_it_builds(script, arguments, status, answer):
    done = script(*arguments)
    assert done.returncode == status
    assert answer in done.stdout + done.stderr
    assert "setup" not in done.stdout

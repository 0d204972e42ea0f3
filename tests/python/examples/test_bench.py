"""The benchmarks, at a tiny size."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from data_directory import eventually
from process_tree import children_of, is_running
from support import ROOT

OURS = ["embank, embedded", "embank, TCP"]
PEERS = {
    "pytorch": "PyTorch",
    "fbgemm": "FBGEMM",
    "rpc": "torch RPC server",
    "tensorflow": "TensorFlow server",
    "redis": "Redis",
}


@pytest.fixture
def start(tmp_path):
    """start(*arguments) starts a run. It must leave no temporary file."""
    (scratch := tmp_path / "scratch").mkdir()
    started = []

    def begin(*arguments, folder=ROOT / "bench", **environment):
        started.append(
            subprocess.Popen(
                [sys.executable, folder / "run.py", "--tiny", "--rounds=1", *arguments],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                env=os.environ | {"TMPDIR": str(scratch)} | environment,
            )
        )
        return started[-1]

    yield begin
    for process in started:
        process.terminate()
        process.wait()
        process.stdout.close()
    assert list(scratch.iterdir()) == []


@pytest.fixture
def run(start, tmp_path):
    """run(*arguments) gives the output and the results of a run that succeeds."""

    def finish(*arguments, **options):
        process = start("--json", tmp_path / "results.json", *arguments, **options)
        output, _ = process.communicate(timeout=900)
        assert process.returncode == 0, output
        return output, json.loads((tmp_path / "results.json").read_text())

    return finish


def test_a_peer_that_is_not_installed_is_left_out(run):
    output, results = run("--only", "step", "--peers", "redis", "tcp", PATH="")
    assert "Redis is left out: redis-server is not installed\n" in output
    assert list(results["workloads"]["step"]) == [*OURS, "raw TCP"]
    measured = [one["what"] for one in results["targets"] if one["met"] is not None]
    assert measured == ["speed against embedded + raw TCP"]


def test_clients_at_once(run):
    _, results = run("--only", "clients")
    assert results["clients"]["small_pulls"] > 0
    assert sum(one["met"] is not None for one in results["targets"]) == 2


def test_an_alter_is_measured(run):
    _, results = run("--only", "alter")
    assert all(one["after"] > one["before"] for one in results["alter"].values())
    assert sum(one["met"] is not None for one in results["targets"]) == 3


def test_a_lost_push_fails_the_run(start, tmp_path):
    folder = shutil.copytree(ROOT / "bench", tmp_path / "bench")
    with (folder / "peers" / "embank_store.py").open("a") as file:
        file.write("""
def run_but_lose_a_push(self, batch):
    loses = self.address is not None and self.store.version == 8
    return self.pull(batch) if loses else Trainer.run(self, batch)

EmbankStep.run = run_but_lose_a_push
""")
    process = start("--only", "step", "--peers", folder=folder)
    output, _ = process.communicate(timeout=60)
    assert process.returncode == 1
    assert "embank, TCP and embank, embedded computed different rows" in output


def test_ctrl_c_leaves_no_process(start):
    process = start("--only", "step", "--peers", "--rounds=100000")

    def family():
        workers = children_of(process.pid)
        return workers + [server for worker in workers for server in children_of(worker)]

    eventually(lambda: len(family()) == 3)
    started = family()
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 128 + signal.SIGINT
    assert not any(map(is_running, started))


@pytest.mark.long
@pytest.mark.parametrize("peer", PEERS)
def test_a_peer_computes_the_same_rows(peer, run):
    output, results = run("--only", "step", "lookup", "--peers", peer)
    if left_out := [line for line in output.splitlines() if "is left out" in line]:
        pytest.skip(left_out[0])
    assert list(results["workloads"]["step"]) == [*OURS, PEERS[peer]]


@pytest.mark.long
def test_a_whole_run_with_its_chart(run, tmp_path):
    pytest.importorskip("matplotlib")
    output, results = run("--tls", "--chart", tmp_path / "chart.png")
    assert len(results["workloads"]) == 12
    if "is left out" not in output.replace("is left out: it has no Adam", ""):
        assert all(one["met"] is not None for one in results["targets"])
    redraw = [ROOT / "bench" / "chart.py", tmp_path / "results.json", tmp_path / "again.png"]
    subprocess.run([sys.executable, *redraw], check=True)
    assert (tmp_path / "again.png").read_bytes() == (tmp_path / "chart.png").read_bytes()


@pytest.mark.long
def test_the_layers_end_with_the_rows_of_torch():
    command = sys.executable, ROOT / "bench" / "layers.py", "--tiny", "--rounds=1"
    _, *cases = subprocess.check_output(command, text=True, timeout=900).splitlines()
    assert [line.count("x") for line in cases] == [2] * 5

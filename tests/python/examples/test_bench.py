"""The benchmarks, at a tiny size."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys

import pytest

from data_directory import eventually
from process_tree import children_of, is_running
from support import ROOT

OURS = ["embank, embedded", "embank, same host", "embank, TCP"]
PEERS = {
    "pytorch": ["PyTorch"],
    "fbgemm": ["FBGEMM"],
    "rpc": ["torch RPC, same host", "torch RPC, TCP"],
    "tensorflow": ["TensorFlow, TCP"],
    "redis": ["Redis, same host", "Redis, TCP"],
}


def measured(results):
    return [one["work"] for one in results["targets"] if one["met"] is not None]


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
    output, results = run("--only", "lookup", "--peers", "redis", "tcp", PATH="")
    assert "Redis, TCP is left out: redis-server is not installed\n" in output
    assert list(results["workloads"]["lookup of 16"]) == [*OURS, "raw TCP"]
    assert measured(results) == ["lookup of 16,384, same host", "lookup of 16, same host"]


def test_the_log_is_measured_through_its_checkpoints(run):
    _, results = run("--only", "log")
    assert list(results["log"]) == OURS[:2]
    assert all(one["checkpoints"] == 2 for one in results["log"].values())
    assert len(measured(results)) == 2


@pytest.mark.parametrize(
    ("ms", "disk_ms", "met"),
    [(9, 8, True), (11, 9.5, False), (23, 20, True), (25, 20, False)],
)
def test_only_a_disk_that_is_too_slow_lifts_a_target(ms, disk_ms, met, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    before = set(sys.modules)
    assess = runpy.run_path(str(ROOT / "bench" / "targets.py"))["assess"]
    for name in set(sys.modules) - before:  # Their names are too common to stay imported.
        if str(ROOT / "bench") in repr(sys.modules[name]):
            del sys.modules[name]
    # Both targets allow 10 ms.
    ours = {"ms": ms, "log_bytes": 1e6}
    results = {
        "workloads": {"layers, large": {"PyTorch": {"ms": 25}, "embank, same host, log": ours}},
        "log": {"embank, embedded": ours | {"plain_ms": 10 / 1.5, "checkpoints": 2}},
        "disk_bytes_per_s": 1e9 / disk_ms,
    }
    assert [one["met"] for one in assess(results) if one["met"] is not None] == [met, met]


def test_clients_at_once(run):
    _, results = run("--only", "clients")
    assert all(results["clients"][name]["small_pulls"] > 0 for name in OURS[1:])
    assert len(measured(results)) == 4


def test_an_alter_is_measured(run):
    _, results = run("--only", "alter")
    assert all(one["after"] > one["before"] for one in results["alter"].values())
    assert len(measured(results)) == 3


def test_a_lost_push_fails_the_run(start, tmp_path):
    folder = shutil.copytree(ROOT / "bench", tmp_path / "bench")
    with (folder / "peers" / "embank_store.py").open("a") as file:
        file.write("""
def run_but_lose_a_push(self, batch):
    loses = self.address is not None and self.store.version == 8
    return self.pull(batch) if loses else Trainer.run(self, batch)

EmbankStep.run = run_but_lose_a_push
""")
    process = start("--only", "dim16", "--peers", folder=folder)
    output, _ = process.communicate(timeout=60)
    assert process.returncode == 1
    assert "embank, same host and embank, embedded computed different rows" in output


def test_ctrl_c_leaves_no_process(start):
    process = start("--only", "dim16", "--peers", "--rounds=100000")

    def family():
        workers = children_of(process.pid)
        return workers + [server for worker in workers for server in children_of(worker)]

    eventually(lambda: len(family()) == 5)
    started = family()
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 128 + signal.SIGINT
    assert not any(map(is_running, started))


@pytest.mark.long
@pytest.mark.parametrize("peer", PEERS)
def test_a_peer_computes_the_same_rows(peer, run):
    output, results = run("--only", "step", "servers", "lookup", "--peers", peer)
    if left_out := [line for line in output.splitlines() if "is left out" in line]:
        pytest.skip(left_out[0])
    steps = results["workloads"]["step"] | results["workloads"]["step, other servers"]
    assert list(steps) == [*OURS, "embank, TLS", *PEERS[peer]]


@pytest.mark.long
def test_a_whole_run_with_its_chart(run, tmp_path):
    pytest.importorskip("matplotlib")
    output, results = run("--chart", tmp_path / "chart.png")
    assert len(results["workloads"]) == 22
    if "is left out" not in output.replace("is left out: it has no Adam", ""):
        assert all(one["met"] is not None for one in results["targets"])
    redraw = [ROOT / "bench" / "chart.py", tmp_path / "results.json", tmp_path / "again.png"]
    subprocess.run([sys.executable, *redraw], check=True)
    assert (tmp_path / "again.png").read_bytes() == (tmp_path / "chart.png").read_bytes()

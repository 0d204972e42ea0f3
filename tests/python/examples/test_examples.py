"""The Python programs in examples/, run as their README says."""

import gzip
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import embank
from dlrm import criteo
from dlrm.synthetic import write_clicks
from support import ROOT, shared_file

EXAMPLES = ROOT / "examples"
CRITEO = "data/criteo/train_examples.txt.gz"
LINE = "\t".join(["1", "7", "", "-1", *["0"] * 10, "68fd1e64", "0000000a", *[""] * 24])


def command(*arguments):
    return [sys.executable, *map(str, arguments)]


def run(*arguments):
    result = subprocess.run(
        command(*arguments), cwd=EXAMPLES, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


DLRM_RUNNER = """
import json, sys, torch
from dlrm.__main__ import main

torch.optim.SGD([torch.zeros(1)])  # Loads the rest of PyTorch, ahead of the forks.
for line in sys.stdin:
    try:
        main(json.loads(line))
        print("exit: 0", flush=True)
    except SystemExit as stop:
        print("exit:", stop.code, flush=True)
"""


@pytest.fixture(scope="module")
def dlrm():
    """dlrm(*arguments) gives the output of a run. All share a process, which loads PyTorch once."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command("-c", DLRM_RUNNER), cwd=EXAMPLES, text=True, **pipes) as runner:

        def run_dlrm(*arguments, ends_with="exit: 0"):
            print(json.dumps(list(map(str, arguments))), file=runner.stdin, flush=True)
            output = ""
            for line in runner.stdout:
                output += line
                if line.startswith("exit:"):
                    break
            assert output.rstrip().endswith(ends_with), output
            return output

        yield run_dlrm
        runner.kill()


def losses_in(output):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


def gap_in(output):
    return float(re.search(r"largest gap to plain .*: (\S+)", output)[1])


def test_the_pycapnp_client_trains_its_rows(serve, connect):
    node = serve()
    run("capnp_client.py", node.address)
    rows = connect(node).table("capnp_example").pull([7, -1, 10**12])
    np.testing.assert_allclose(rows, 1, atol=1e-5)
    assert "step 20: the rows are within 0.00000" in run("capnp_client.py")


def test_the_parameter_server_example_learns():
    output = run("parameter_server.py")
    before, after = losses_in(output)
    assert "after 600 steps" in output
    assert after < 0.45 < 0.65 < before  # The best that a model can expect is 0.325.


def test_the_keras_example_follows_plain_keras(capsys):
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(EXAMPLES / "keras_model.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert gap_in(output) < 1e-4
    assert losses_in(output)[-1] < losses_in(output)[0] - 0.1


def test_the_dlrm_follows_plain_pytorch(dlrm):
    output = dlrm("--compare")
    assert gap_in(output) < 1e-4
    assert losses_in(output)[-1] < losses_in(output)[0] - 0.05


def test_the_dlrm_follows_plain_pytorch_on_criteo(dlrm):
    output = dlrm(shared_file(CRITEO), "--trainers", 2, "--compare")
    assert "over 79 steps" in output
    assert gap_in(output) < 1e-4


def test_admission_keeps_the_ids_that_came_often_enough(tmp_path):
    clicks = write_clicks(tmp_path / "clicks.tsv", 200)
    ids = read(clicks).ids[:160]
    counts = np.concatenate(
        [np.unique(c[c != criteo.MISSING], return_counts=True)[1] for c in ids.T]
    )
    output = run("admission.py", clicks, "--admit-after", 1, 3, "--runs", 1)
    table = [list(map(int, line.split()[:3])) for line in output.splitlines()[2:]]
    assert table == [[n, (counts >= n).sum(), (counts < n).sum()] for n in (1, 3)]


def test_sync_trainers_follow_plain_pytorch_with_an_empty_share(dlrm, tmp_path):
    clicks = write_clicks(tmp_path / "clicks.tsv", 129)
    assert gap_in(dlrm(clicks, "--trainers", 3, "--epochs", 3, "--compare")) < 1e-4


def test_async_trainers_learn(dlrm):
    losses = losses_in(dlrm("--trainers", 2, "--mode", "async"))
    assert len(losses) == 4
    assert losses[-1] < losses[0] - 0.03


def contents(directory):
    with embank.Checkpoint(directory / "checkpoints") as checkpoint:
        found = {name: value.tobytes() for name, value in checkpoint.pull_dense().items()}
        for name in checkpoint.tables():
            table = checkpoint.table(name)
            rows = table.retrieve(np.sort(np.concatenate([part.ids for part in table.scan()])))
            arrays = rows.ids, rows.rows, rows.slots["accumulator"]
            found[name] = table.steps, *(array.tobytes() for array in arrays)
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def kill_after(arguments, report):
    """Kills the example alone. Its node and trainers must not outlive it."""
    example = command("-m", "dlrm", *arguments)
    with subprocess.Popen(example, cwd=EXAMPLES, stdout=subprocess.PIPE) as process:
        try:
            assert any(line.startswith(report) for line in process.stdout)
            children = [
                stat.parent.name
                for stat in Path("/proc").glob("[0-9]*/stat")
                if parent_of(stat) == process.pid
            ]
        finally:
            os.kill(process.pid, signal.SIGKILL)
    deadline = time.monotonic() + 60
    while any(map(is_running, children)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def newest_checkpoint(directory):
    """Opens it by its own path, since the directory is refused while its log is ahead."""
    return embank.Checkpoint(max(directory.glob("checkpoints/*-v*[0-9]")))


def parent_of(stat):
    try:
        return int(stat.read_text().rpartition(")")[2].split()[1])
    except OSError:
        return None


@pytest.mark.parametrize("trainers", [3, pytest.param(1, marks=pytest.mark.long)])
def test_a_killed_sync_run_ends_as_one_that_was_never_interrupted(dlrm, tmp_path, trainers):
    clicks = write_clicks(tmp_path / "clicks.tsv", 129)  # The last batch has a single line.
    arguments = clicks, "--trainers", trainers, "--batch-size", 32, "--every", 3
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    kill_after([*arguments, "--dir", killed, "--epochs", 10**6], b"step 6:")
    with newest_checkpoint(killed) as newest:
        epochs = newest.table("C1").steps // 5 + 2
    resumed = dlrm(*arguments, "--dir", killed, "--epochs", epochs)
    uninterrupted = dlrm(*arguments, "--dir", whole, "--epochs", epochs)
    assert int(re.search(r"resuming after step (\d+)", resumed)[1]) >= 6
    assert f"step {5 * epochs}:" in resumed
    assert losses_in(resumed)[-1] == losses_in(uninterrupted)[-1]
    assert contents(killed) == contents(whole)


@pytest.mark.long
def test_async_trainers_resume_and_take_each_step_once(dlrm, tmp_path):
    arguments = "--trainers", 2, "--mode", "async", "--dir", tmp_path
    kill_after([*arguments, "--epochs", 10**6], b"step 20:")
    with newest_checkpoint(tmp_path) as newest:
        epochs = newest.table("C1").steps // (2 * 79) + 1
    assert "resuming" in dlrm(*arguments, "--epochs", epochs)
    assert contents(tmp_path)["C1"][0] == 2 * 79 * epochs


def test_a_bad_line_stops_all_trainers(dlrm, tmp_path):
    (tmp_path / "day_0").write_text(f"{LINE}\n" * 5 + "oops\n")
    errors = dlrm(tmp_path / "day_0", "--trainers", 2, ends_with="since trainer 1 did")
    assert "day_0, line 6: expected 40 fields" in errors
    assert "Traceback" not in errors


def test_a_run_resumes_only_with_its_own_settings(dlrm, tmp_path):
    arguments = write_clicks(tmp_path / "clicks.tsv", 10), "--dir", tmp_path / "run"
    dlrm(*arguments)
    dlrm(*arguments, "--batch-size", 4, ends_with="has --batch-size 128, not 4")
    assert "step 2: loss" in dlrm(*arguments, "--epochs", 2)


def write_day(folder, data):
    path = folder / ("day.gz" if data.startswith(b"\x1f\x8b") else "day")
    path.write_bytes(data)
    return path


def read(*paths):
    (lines,) = criteo.batches(paths, 10**6)
    return criteo.parse(lines)


@pytest.mark.parametrize(
    "data",
    [
        f"{LINE}\n".encode(),
        LINE.encode(),
        gzip.compress(f"{LINE}\n".encode()),
        f"\ufefflabel\tI1\r\n\r\n{LINE}\r\n\r\n".encode(),
        LINE.replace("\t7\t", "\t7.0\t").replace("68fd1e64\t0000000a", "68FD1E64\ta").encode(),
        "\t".join(f'"{field}" ' for field in LINE.split("\t")).encode(),
    ],
    ids=["plain", "no newline", "gzip", "Windows", "respelled", "quoted"],
)
def test_the_reader_takes_a_line_in_its_usual_forms(tmp_path, data):
    day = write_day(tmp_path, data)
    labels, numbers, ids = read(day, day)
    assert labels.tolist() == [1, 1]
    np.testing.assert_allclose(numbers, [[np.log(8)] + [0] * 12] * 2, rtol=1e-6)
    assert ids.tolist() == [[0x68FD1E64, 10] + [criteo.MISSING] * 24] * 2


BAD_FILES = {
    ", line 3: expected 40 fields .* found 16": f"{LINE}\n\n{LINE.rstrip()}\n".encode(),
    ", line 1: expected 40 fields .* found 1$": LINE.replace("\t", ",").encode(),
    ", line 1: the label must be 0 or 1, not '2'": f"2{LINE[1:]}".encode(),
    ", line 1: I1 must be an integer, not 'nan'": LINE.replace("7", "nan").encode(),
    ", line 1: C2 must be .* hex digits, not '-1'": LINE.replace("0000000a", "-1").encode(),
    ", line 1: this is not UTF-8": LINE.encode("utf-16"),
    r", after line \d+: Compressed file ended": gzip.compress(f"{LINE}\n".encode() * 999)[:-9],
    ": it has no examples": b"\n",
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_the_reader_names_the_file_and_the_line(tmp_path, message):
    day = write_day(tmp_path, BAD_FILES[message])
    with pytest.raises(criteo.BadFileError, match=re.escape(str(day)) + message):
        read(day)


def test_the_reader_says_what_a_gzipped_file_must_be_called(tmp_path):
    (tmp_path / "day").write_bytes(gzip.compress(LINE.encode()))
    with pytest.raises(criteo.BadFileError, match=r"name must end in \.gz"):
        read(tmp_path / "day")


def test_the_reader_counts_the_criteo_sample_as_its_source_does():
    labels, _, ids = read(shared_file(CRITEO))
    assert (len(labels), labels.sum(), (ids == criteo.MISSING).sum()) == (10_000, 2_182, 29_640)
    assert sum(len(set(column) - {criteo.MISSING}) for column in ids.T.tolist()) == 43_579

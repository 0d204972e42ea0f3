"""`embank import` and `embank export`, and the manual's page about them."""

import os
import pty
import re
import signal
import subprocess

import numpy as np
import pytest

from checks import noise
from formats import CASES, assert_same, case, contents, copy_of_case, expected, imported
from support import EMBANK, ROOT, run_embank, run_python


def test_it_prints_what_became_what(tmp_path):
    result = run_embank("import", "tensorflow", case("tensorflow"), "in", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    *items, last = result.stdout.splitlines()
    assert items == [
        "table  item_embedding: float32 [100, 4], row i has id i, adam after 100 steps",
        "slot   m: float32 [100, 4], from item_embedding/Adam/m",
        "slot   v: float32 [100, 4], from item_embedding/Adam/v",
        "dense  mlp/kernel: float32 [4, 3]",
    ]
    assert re.fullmatch(rf"wrote  {tmp_path}/in/\S+, version 100", last)
    assert_same(contents(tmp_path / "in"), expected("tensorflow"))


def test_options_arrive_and_losses_go_to_standard_error(tmp_path):
    imported("tensorflow", case("tensorflow"), tmp_path / "in")
    options = ["--rename", "item_embedding=feature_0_100", "--chunk-rows", 60, "--only", "item*"]
    result = run_embank("export", "dlrm", "in", *options, "out", cwd=tmp_path)
    assert result.returncode == 0
    assert re.fullmatch(r"embank: warning: .*slots 'm', 'v' are left out.*\n", result.stderr)
    assert sorted(os.listdir(tmp_path / "out")) == [f"feature_0_100_part{n}.npy" for n in (0, 1)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["import", "elasticdl", CASES / "elasticdl/broken_missing_shard", "in"], "variables-1-of"),
        (["import", "pickle", "a", "b"], "safetensors"),
        (["export", "npy", "absent", "out"], "absent"),
    ],
)
def test_an_error_has_no_traceback(arguments, words, tmp_path):
    result = run_embank(*arguments, cwd=tmp_path)
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert words in result.stderr
    assert "Traceback" not in result.stderr
    assert os.listdir(tmp_path) == []


def test_a_name_cannot_forge_a_line(tmp_path):
    np.savez(tmp_path / "t.npz", **{"a\nwrote \x1b[2J": noise(1, 2, 2)})
    lines = str(imported("npy", tmp_path / "t.npz", tmp_path / "in")).splitlines()
    assert lines[0].startswith(r"table  a\nwrote \x1b[2J: float32")


def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb") as stderr:
        command = [*EMBANK, "import", "dlrm", case("dlrm"), tmp_path / "in"]
        environment = {**os.environ, "TQDM_NCOLS": "80", "TQDM_NROWS": "24"}
        subprocess.run(
            command, stdout=subprocess.DEVNULL, stderr=stderr, check=True, env=environment
        )
        shown = b""
        stderr.write(b"END")
        stderr.flush()
        while b"END" not in shown:
            shown += terminal.read(4096)
    assert b"import: 100%" in shown


@pytest.mark.parametrize("command", ["import npy t.npy again", "export npy in new/out"])
def test_a_signal_leaves_no_partial_output(command, tmp_path):
    np.save(tmp_path / "t.npy", noise(1, 9, 2))
    imported("npy", tmp_path / "t.npy", tmp_path / "in")
    script = """
        import os, signal, sys
        from embank.formats import _command
        from embank.formats._exporting import _plans
        from embank.formats._importing import _checkpoint_writer
        _checkpoint_writer.Item = _plans.scatter = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
        try:
            _command.run(sys.argv[1:])
        except SystemExit as stop:
            print(stop.code)
    """
    assert run_python(script, *command.split(), cwd=tmp_path) == str(128 + signal.SIGTERM)
    assert sorted(os.listdir(tmp_path)) == ["in", "t.npy"]


def test_a_format_needs_only_its_own_library(tmp_path):
    script = """
        import sys
        sys.modules.update(dict.fromkeys("pyarrow safetensors google tensorflow torch".split()))
        import embank
        embank.import_checkpoint("dlrm", sys.argv[1], "in")
        for format in ("parquet", "elasticdl", "tensorflow"):
            try:
                embank.export_checkpoint(format, "in", "out")
            except embank.InvalidArgumentError as error:
                print(str(error).split(": pip install ")[1])
    """
    advice = run_python(script, case("dlrm"), cwd=tmp_path).split()
    assert advice == ["'embank[parquet]'", "'embank[elasticdl]'", "'embank[tensorflow]'"]
    assert os.listdir(tmp_path) == ["in"]


def test_the_examples_of_the_manual_run(tmp_path):
    copy_of_case("dlrm", tmp_path).rename(tmp_path / "nvidia")
    page = (ROOT / "docs" / "import-export.md").read_text()
    run_python("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), cwd=tmp_path)
    again = imported("dlrm", tmp_path / "joined", tmp_path / "again")
    assert_same(contents(again), expected("dlrm"))
    assert "feature_0_10" in np.load(tmp_path / "trained.npz")

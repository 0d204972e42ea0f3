"""`embank checkpoint`, `inspect`, `verify` and `diff`, and the settings about files."""

import json
import shutil
from pathlib import Path

import pytest

import embank
from checks import exact_table, ones
from data_directory import flip_bit
from history import train, trained
from support import run_embank


def run(*args, status=0):
    result = run_embank(*(Path(a) if isinstance(a, embank.CheckpointInfo) else a for a in args))
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout + result.stderr


def test_checkpoint(served):
    store = trained(served.open())
    for flags, full in ([], True), ([], False), (["--full"], True):
        output = run("checkpoint", served.address, *flags)
        newest = store.checkpoints()[-1]
        assert (newest.path in output, newest.full, newest.automatic) == (True, full, False)


def test_checkpoint_of_a_node_with_no_directory(serve):
    assert "directory" in run("checkpoint", serve().address, status=1)


def test_inspect(embedded):
    store = embedded.open()
    exact_table(store, 'users "é"').push(range(321), ones(321, 2))
    store.init_dense({"bias": ones(3)}, version=987)
    written = store.checkpoint({"position": b"17"})
    text = run("inspect", written)
    assert all(word in text for word in ["users", "321", "987", "dense", "position"])
    described = json.loads(run_embank("inspect", Path(written).parent, "--json").stdout)
    assert (described["id"], described["version"]) == (written.id, 987)


def test_verify_reads_the_parents_too(embedded):
    store = trained(embedded.open())
    base = store.checkpoint()
    part = train(store, 8, 10).checkpoint()
    run("verify", part)
    file = max(Path(base).glob("*.safetensors"), key=lambda file: file.stat().st_size)
    flip_bit(file, -1)
    assert str(file) in run("verify", part, status=1)
    assert str(file) in run("diff", part, part, status=1)


def test_diff_looks_at_contents_and_not_at_layout(embedded, tmp_path):
    store = trained(embedded.open(), shards=1)
    store.checkpoint()
    part = train(store, 8, 12).checkpoint()
    with embank.open(tmp_path / "other") as other:
        run("diff", part, trained(other, 12, shards=3).checkpoint())


def nudge_slot(store):
    rows = store.table("tags").retrieve([4242])
    store.table("tags").assign([4242], rows.rows, {"accumulator": rows.slots["accumulator"] + 1})


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda store: store.table("tags").assign([4242], 2 * ones(1, 3)), "4242"),
        (nudge_slot, "4242"),
        (lambda store: store.table("tags").remove([4242]), "1 are only in the first"),
        (lambda store: store.table("tags").assign([4343], ones(1, 3)), "1 only in the second"),
        (lambda store: store.table("tags").assign([], [], steps=77), "77"),
        (lambda store: store.drop_table("tags"), "tags"),
        (lambda store: store.assign_dense({"bias": 9.0}), "bias"),
    ],
    ids=["row", "slot", "removed", "added", "steps", "table", "dense"],
)
def test_diff_names_what_differs(embedded, change, word):
    store = trained(embedded.open())
    store.table("tags").assign([4242], ones(1, 3))
    before = store.checkpoint()
    change(store)
    output = run("diff", before, store.checkpoint(), status=1)
    assert word in output


def test_a_path_with_no_checkpoint(tmp_path):
    absent = tmp_path / "absent"
    for args in ["inspect", absent], ["verify", absent], ["diff", absent, absent]:
        assert "absent" in run(*args, status=1)


def test_serve_names_a_damaged_checkpoint(embedded, tmp_path):
    copy = shutil.copytree(trained(embedded.open()).checkpoint(), tmp_path / "copy")
    file = max(copy.glob("*.safetensors"), key=lambda file: file.stat().st_size)
    flip_bit(file, -1)
    assert str(file) in run("serve", "--listen", "127.0.0.1:0", "--restore", copy, status=1)


@pytest.mark.parametrize("every", ['"500ms"', '"2h"', '"never"', "90", "0.5"])
def test_check_prints_settings_that_read_back_and_creates_nothing(config_file, tmp_path, every):
    text = f'[[node]]\ndata_dir = "data"\n[checkpoint]\nevery = {every}\nevery_versions = 7\n'
    printed = run_embank("check", config_file(text)).stdout
    assert str(tmp_path / "data") in printed
    assert run_embank("check", config_file(printed)).stdout == printed
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize(
    ("section", "line"),
    [
        ("checkpoint", 'every = "soon"'),
        ("checkpoint", "every = -1"),
        ("checkpoint", "every_versions = -5"),
        ("checkpoint", "keep = 0"),
        ("storage", 'durability = "forever"'),
        ("storage", 'max_log_bytes = "lots"'),
    ],
)
def test_a_wrong_setting_is_named_with_its_line(config_file, section, line):
    config = config_file(f'[[node]]\ndata_dir = "data"\n[{section}]\n{line}\n')
    with pytest.raises(embank.InvalidArgumentError, match=f":4: .*{line.split()[0]}"):
        embank.open(config=config)

"""Whoever is given a store's folder gets its newest rows, or a refusal that says what to do."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import embank
from checks import exact_table, ones
from data_directory import flip_bit, settings
from support import run_embank


def run_ahead(store):
    """Leaves the store at version 9, and gives a checkpoint of version 2."""
    table = exact_table(store)
    table.push([0], -ones(1, 2))
    old = store.checkpoint()
    for _ in range(7):
        table.push([0], -ones(1, 2))
    return old


def row_in(path):
    with embank.Checkpoint(path) as checkpoint:
        return checkpoint.table(checkpoint.tables()[0]).pull([0])[0, 0]


def assert_refused(path, old):
    advice = rf"version 9, .* version 2\. .*embank checkpoint.* name it: .*{Path(old).name}"
    with pytest.raises(embank.InvalidArgumentError, match=advice):
        embank.Checkpoint(path)


def log_ahead(path):
    return json.loads(run_embank("inspect", path, "--json").stdout)["log_ahead"]


def test_no_reader_takes_an_old_checkpoint_for_a_killed_store(served, tmp_path):
    old = run_ahead(served.open())
    served.crash()
    data, exported = served.path, tmp_path / "t.npy"
    (tmp_path / "link").symlink_to(data / "checkpoints")
    for path in data, data / "checkpoints", f"{data}/checkpoints/", tmp_path / "link":
        assert_refused(path, old)
    with embank.open() as other, pytest.raises(embank.InvalidArgumentError, match="version 9"):
        other.load(data)
    with pytest.raises(embank.InvalidArgumentError, match="version 9"):
        embank.open(restore=data)
    for command in ["export", "npy", data, exported], ["diff", data, old.path]:
        done = run_embank(*command)
        assert (done.returncode, "version 9" in done.stderr) == (1, True)
    assert not exported.exists()

    assert re.search(r"log +7 versions ahead, at version 9", run_embank("inspect", data).stdout)
    assert log_ahead(data) == 7
    assert run_embank("verify", data).returncode == 0
    assert row_in(old.path) == row_in(shutil.copytree(data / "checkpoints", tmp_path / "copy")) == 1

    embank.open(data).close()
    embank.export_checkpoint("npy", data, exported)
    assert (np.load(exported)[0, 0], log_ahead(data)) == (8, 0)


def test_a_running_store_is_read_after_a_checkpoint_or_a_restore(embedded):
    store = embedded.open()
    old = run_ahead(store)
    assert_refused(embedded.path, old)
    assert store.restore(embedded.path) == old
    assert row_in(embedded.path) == 1
    exact_table(store).push([0], ones(1, 2))
    with pytest.raises(embank.InvalidArgumentError, match="version 3"):
        embank.Checkpoint(embedded.path)
    store.checkpoint()
    assert row_in(embedded.path) == 0


def test_a_store_with_only_a_log_is_not_called_empty(embedded):
    exact_table(embedded.open()).push([0], ones(1, 2))
    for path in embedded.path, embedded.path / "checkpoints":
        with pytest.raises(embank.NotFoundError, match=r"version 2\. Write a checkpoint"):
            embank.Checkpoint(path)


def test_a_log_that_cannot_be_read_may_be_ahead(embedded):
    old = run_ahead(embedded.open())
    embedded.crash()
    flip_bit(embedded.logs()[-1], 300)
    with pytest.raises(embank.InvalidArgumentError, match=r"may be ahead.*\.log is damaged"):
        embank.Checkpoint(embedded.path)
    assert (log_ahead(embedded.path), row_in(old.path)) == (None, 1)


def test_the_checkpoint_of_another_store_is_not_taken_for_the_newest(embedded, tmp_path):
    run_ahead(embedded.open())
    embedded.stop()
    with embank.open(tmp_path / "other") as other:
        exact_table(other)
        foreign = [other.checkpoint(full=True) for _ in range(3)][-1]
    shutil.copytree(foreign, embedded.path / "checkpoints" / "000003-v1")
    with pytest.raises(embank.InvalidArgumentError, match="another store"):
        embank.Checkpoint(embedded.path)


def test_a_checkpoint_folder_elsewhere_knows_its_log(embedded, tmp_path):
    folder = tmp_path / "elsewhere"
    old = run_ahead(embedded.open(settings(checkpoint={"dir": str(folder)})))
    assert_refused(folder, old)
    assert row_in(shutil.copytree(folder, tmp_path / "backup")) == 1
    moved = folder.rename(tmp_path / "moved")
    assert_refused(moved, old)
    moved.rename(folder)
    embedded.stop()
    assert row_in(folder) == 8


def test_a_folder_of_other_logs_is_not_taken_for_the_stores(embedded, tmp_path):
    run_ahead(embedded.open(settings(checkpoint={"dir": str(tmp_path / "checkpoints")})))
    embedded.stop()
    (tmp_path / "log").mkdir()
    (tmp_path / "log" / "20270102.log").write_text("started")
    assert row_in(tmp_path / "checkpoints") == 8


def test_the_checkpoint_folder_of_a_cluster_knows_the_log_of_its_lead(new_cluster, connect):
    cluster = new_cluster(2, durable=True)
    old = run_ahead(connect(cluster))
    cluster.kill()
    folder = cluster.folder / "checkpoints"
    assert_refused(folder, old)
    assert log_ahead(folder) == 7
    connect(cluster.start()).checkpoint()
    assert row_in(folder) == 8

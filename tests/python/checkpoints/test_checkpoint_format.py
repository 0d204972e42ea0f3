"""The files are what docs/checkpoint-format.md says, and stored samples stay readable."""

import re
import shutil
from pathlib import Path

import pytest

import embank
from checks import DTYPES, OPTIMIZERS, contents, exact_table, noise, state
from data_directory import versions
from format_reader import read_extra, read_state
from history import train, trained
from support import ROOT

# Written once, by samples/write_sample.py. A later release must read it as it is.
SAMPLE = Path(__file__).parents[1] / "samples" / "format-1"


@pytest.mark.parametrize(("name", "dtype"), list(zip(OPTIMIZERS, DTYPES * 2, strict=True)))
def test_a_reader_without_embank(embedded, name, dtype):
    store = trained(embedded.open(), optimizer=OPTIMIZERS[name], dtype=dtype, shards=3)
    for act in [
        lambda: exact_table(store, dim=300).push(range(3000), noise(0, 3000, 300)),
        lambda: train(store, 8, 16),
        lambda: store.table("t").remove(range(0, 3000, 7)),
        lambda: (store.drop_table("t"), exact_table(store).push([1], noise(0, 1, 2))),
    ]:
        act()
        extra = {"z": b"odd", "empty": b"", "version": str(store.version).encode()}
        folder = Path(store.checkpoint(extra))
        same = read_state(folder) == state(store)
        assert same
        assert read_extra(folder) == extra


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_reader_on_the_page(embedded, dtype):
    page = (ROOT / "docs/checkpoint-format.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    scope = {}
    exec(code, scope)
    store = trained(embedded.open(), dtype=dtype, shards=3)
    store.checkpoint()
    exact_table(store, "late").push([1], noise(0, 1, 2))
    folder = Path(train(store, 8, 16).checkpoint())
    for name in store.tables():
        rows = {id_: row.tobytes() for id_, row in scope["read_table"](folder, name).items()}
        assert rows == {id_: row for id_, (row, _) in contents(store.table(name)).items()}


@pytest.fixture
def sample(tmp_path):
    with embank.open(shutil.copytree(SAMPLE, tmp_path / "sample")) as store:
        yield store


def test_the_samples_log(sample):
    assert (sample.version, sample.tables()) == (14, ["users", "late"])
    users, late = sample.table("users"), sample.table("late")
    rows = users.retrieve([-1, 2, 3, 2**40])
    assert users.contains([-1, 1, 2, 3, 2**40]).tolist() == [True, False, False, True, True]
    assert rows.rows.tolist() == [[-1.25, -2.5], [0, 0], [7, 8], [-5, -6]]
    assert rows.slots["momentum"].tolist() == [[1, 2], [0, 0], [0.5, 0.25], [5, 6]]
    assert (users.steps, late.steps, late.spec.dtype) == (41, 1, "bfloat16")
    assert late.pull([9]).tolist() == [[-2]]
    dense = {name: value.tolist() for name, value in sample.pull_dense().items()}
    assert dense == {"w": [[0.5], [1]], "bias": 2.5}


def test_the_samples_checkpoints(sample):
    assert versions(sample) == [4, 6]
    base, part = sample.checkpoints()
    assert (base.full, part.full, part.extra) == (True, False, {"position": b"17"})
    sample.restore()
    assert state(sample) == read_state(Path(part))
    assert sample.table("users").pull([-1, 1, 2**40]).tolist() == [[-1, -2], [0, 0], [-5, -6]]
    assert sample.table("gone").pull([0]).tolist() == [[1.5]]


def test_what_the_release_abandoned_is_never_deleted(sample):
    abandoned, *_, newest = sample.checkpoints(abandoned=True)
    assert (abandoned.version, abandoned.abandoned) == (7, True)
    for _ in range(5):
        sample.table("users").push([1], [[1, 1]])
        sample.restore(newest)
    sample.at(abandoned).verify()


def test_the_sample_of_format_2(tmp_path):
    with embank.open(shutil.copytree(SAMPLE.with_name("format-2"), tmp_path / "sample")) as store:
        assert (store.version, sorted(store.tables())) == (12, ["items", "people"])
        people = store.table("people")
        rows = people.retrieve([-1, 1, 2])
        assert (people.spec.dtype, people.steps) == ("float16", 2)
        assert rows.rows.tolist() == [[-1, -2], [-3, -4], [-5, -6]]
        assert rows.slots["momentum"].tolist() == [[0, 0], [0, 0], [5, 6]]
        assert store.table("items").pull([7, 8]).tolist() == [[1.5], [-2.5]]
        assert store.table("items").spec.follows_trainer
        assert not people.spec.follows_trainer

        undo, save, best = store.checkpoints(abandoned=True)
        assert (undo.version, undo.abandoned) == (3, True)
        assert store.at(undo).table("users").pull([1]).tolist() == [[-4, -5]]
        assert (save.tags, save.extra) == (["día 1"], {"state": b"17"})
        assert save._saved_tables == [(1, "users", True)]
        assert store.at("best").tables() == ["users"]
        assert state(store.at("best")) == read_state(Path(best))

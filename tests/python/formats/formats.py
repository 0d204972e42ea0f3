"""What the tests of import and export share: fixtures, and checkpoints as plain arrays."""

import contextlib
import shutil
import warnings

import numpy as np
import pytest

import embank
from checks import noise
from support import ROOT

CASES = ROOT / "tests" / "cases" / "formats"
SOURCES = {
    "dlrm": "checkpoint",
    "elasticdl": "checkpoint",
    "tensorflow": "checkpoint/model.ckpt-100",
}
ODD_IDS = np.array([-(2**63), -1, 0, 7, 2**40, 2**63 - 1])


def case(format):
    return CASES / format / SOURCES[format]


def copy_of_case(format, folder):
    return shutil.copytree(CASES / format, folder / format) / SOURCES[format]


def expected(format):
    with np.load(CASES / format / "expected.npz") as arrays:
        return dict(arrays)


def _quietly(call):
    def quiet(*args, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # The report has them too.
            return call(*args, **options)

    return quiet


imported = _quietly(embank.import_checkpoint)
exported = _quietly(embank.export_checkpoint)


def contents(checkpoint):
    """All its numbers, under the names of expected.npz."""
    arrays = {}
    with embank.Checkpoint(checkpoint) as view:
        for name in view.tables():
            table = view.table(name)
            ids = np.concatenate([np.empty(0, np.int64), *(page.ids for page in table.scan())])
            stored = table.retrieve(np.sort(ids))
            arrays.update({f"{name}/ids": stored.ids, f"{name}/rows": stored.rows})
            arrays.update({f"{name}/slots/{slot}": each for slot, each in stored.slots.items()})
        with contextlib.suppress(embank.NotFoundError):
            arrays.update({f"dense/{name}": each for name, each in view.pull_dense().items()})
    return arrays


def matrix(name, rows):
    """The `contents` of a table in which row i has id i."""
    return {f"{name}/ids": np.arange(len(rows)), f"{name}/rows": np.asarray(rows, np.float32)}


def assert_same(got, wanted):
    """The same names, dtypes, shapes and bits."""
    assert sorted(got) == sorted(wanted)
    for name, array in wanted.items():
        assert (got[name].dtype, got[name].shape) == (array.dtype, array.shape), name
        if array.dtype == object:
            assert got[name].tolist() == array.tolist(), name
        else:
            assert got[name].tobytes() == array.tobytes(), name


def checkpoint_of(folder, tables, dense=None, **options):
    """Trains a table of dim 3 on the ids of each name, and gives the checkpoint's path."""
    with embank.open(folder, shards=3, durability="checkpoint") as store:
        for seed, (name, ids) in enumerate(tables.items()):
            table = store.create_table(name, 3, **options)
            for step in range(2):
                table.push(ids, noise([seed, step], len(ids), 3))
        if dense:
            store.init_dense(dense)
        return store.checkpoint().path


def train(checkpoint, folder, name, ids, grads, **options):
    """One more step on an imported table. Gives the new checkpoint's path."""
    with embank.open(folder, restore=checkpoint, durability="checkpoint") as store:
        store.create_table(name, store.table(name).dim, **options).push(ids, grads)
        return store.checkpoint().path


@contextlib.contextmanager
def refusal(folder, *words):
    """The block raises an error with these words, and leaves `folder` as it was."""
    before = sorted(folder.rglob("*"))
    with pytest.raises(embank.Error) as raised:
        yield
    for word in words:
        assert str(word) in str(raised.value)
    assert sorted(folder.rglob("*")) == before


def cut(file, size):
    file.write_bytes(file.read_bytes()[:size])

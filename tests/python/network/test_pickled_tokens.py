"""No pickle holds a token, and workers get theirs all the same."""

import copy
import io
import pickle
import subprocess
import sys

import pytest

import embank
from checks import exact_table, ones
from guards import READ_TOKEN, TOKEN, assert_no_token_in, with_tokens
from support import run_python

WORKERS = """
import multiprocessing, pickle, sys
import embank

def push(table):
    return table.push([1], [[1.0, 1.0]])

class PicklesItself:
    def __init__(self, table):
        self.table = table
    def __reduce__(self):
        return pickle.loads, (pickle.dumps(self.table),)

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[3])
    with context.Pool(1) as pool:  # Its worker is older than the store.
        table = embank.connect(sys.argv[1], token=sys.argv[2]).table("t")
        pool.apply(push, [table])
    for argument in table, table if sys.argv[3] == "fork" else PicklesItself(table):
        worker = context.Process(target=push, args=[argument])
        worker.start()
        worker.join()
"""

LOADER = """
import sys
import embank, torch

class Rows(torch.utils.data.Dataset):
    def __init__(self, table):
        self.table = table
    def __len__(self):
        return 1
    def __getitem__(self, index):
        return self.table.push([1], [[1.0, 1.0]])

if __name__ == "__main__":
    rows = Rows(embank.connect(sys.argv[1], token=sys.argv[2]).table("t"))
    list(torch.utils.data.DataLoader(rows, num_workers=1, multiprocessing_context=sys.argv[3]))
"""


@pytest.fixture
def node(tmp_path, serve):
    return serve(with_tokens(tmp_path), flags=["--data", tmp_path / "data"])


@pytest.fixture
def store(node, connect):
    store = connect(node, token=TOKEN)
    exact_table(store)
    return store


def test_a_copy_in_this_process_has_the_token_of_its_original(node, store, connect):
    table, reader = store.table("t"), connect(node, token=READ_TOKEN)
    pickled = pickle.dumps([table, reader, store.checkpoint(), store.at()])
    assert_no_token_in(pickled.decode("latin-1"))
    assert_no_token_in(f"{store!r} {table!r} {store.status()} {vars(store._handle)}")
    table_again, reader_again, _, _ = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    for version, each in enumerate([table_again, copy.deepcopy(table), copy.copy(table)], 2):
        assert each.push([1], ones(1, 2)) == version
    with pytest.raises(embank.UnauthorizedError, match="read-only"):
        reader_again.drop_table("t")


def test_a_saved_model_holds_no_token(store):
    torch = pytest.importorskip("torch")
    from embank.torch import Embedding, Optimizer

    model, file = Embedding(store, "e", 2), io.BytesIO()
    torch.save((model, Optimizer(model)), file)
    assert_no_token_in(file.getvalue().decode("latin-1"))
    file.seek(0)
    loaded, _ = torch.load(file, weights_only=False)
    assert loaded(torch.tensor([1])).equal(model(torch.tensor([1])))


def test_another_program_must_bring_its_own_token(node, store):
    script = """
        import os, pickle, sys
        import embank
        load = lambda: pickle.loads(bytes.fromhex(sys.argv[1]))
        try:
            load().version
        except embank.UnauthorizedError as error:
            print("pickle" in str(error) and "EMBANK_TOKEN" in str(error))
        os.environ["EMBANK_TOKEN"] = sys.argv[3]
        print(load().version)
        del os.environ["EMBANK_TOKEN"]
        embank.connect(sys.argv[2], token=sys.argv[3])
        print(load().version)
    """
    printed = run_python(script, pickle.dumps(store).hex(), node.address, TOKEN)
    assert printed.split() == ["True", "1", "1"]


def run_program(text, folder, *arguments):
    """Runs the program from a file, because a spawned worker imports its main module again."""
    (path := folder / "program.py").write_text(text)
    subprocess.run([sys.executable, path, *arguments], check=True, timeout=120)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_of_multiprocessing_is_handed_the_token(node, store, tmp_path, method):
    run_program(WORKERS, tmp_path, node.address, TOKEN, method)
    assert store.table("t").steps == 3


@pytest.mark.long
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_of_a_data_loader_is_handed_the_token(node, store, tmp_path, method):
    pytest.importorskip("torch")
    run_program(LOADER, tmp_path, node.address, TOKEN, method)
    assert store.table("t").steps == 1


def test_a_pickle_of_a_store_that_had_the_environments_token_takes_a_given_one(
    node, store, monkeypatch
):
    with monkeypatch.context() as patched:
        patched.setenv("EMBANK_TOKEN", TOKEN)
        with embank.connect(node.address) as original:
            saved = pickle.dumps(original.table("t"))
    assert pickle.loads(saved).push([1], ones(1, 2)) == 2

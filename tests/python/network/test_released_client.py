"""A client of the first release works against today's node and today's cluster.

The release is built from git history into build/, once. EMBANK_RELEASED may instead name a folder
that holds its installed package.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import embank
from support import ROOT

pytestmark = pytest.mark.long

RELEASE = "995f751"

# Answers each pickled expression with its pickled value, or with the name of embank's error.
INTERPRETER = """
import pickle, sys
import embank, numpy as np
names = {"embank": embank, "np": np}
while sys.stdin.buffer.peek(1):
    try:
        value = eval(pickle.load(sys.stdin.buffer), names)
    except embank.Error as error:
        value = type(error).__name__
    pickle.dump(value, sys.stdout.buffer)
    sys.stdout.buffer.flush()
"""

# The ids fall on every node. Row i of `t` is -i times the number of these pushes.
SETUP = """
ids = np.arange(60)
grads = np.repeat(ids, 2).reshape(60, 2).astype(np.float32)
table = store.create_table("t", 2, optimizer=embank.SGD(lr=1), initializer=embank.Zeros())
"""
PUSH = "table.push(ids, grads)"
PULL = "table.pull(ids).tolist()"


def rows_after(pushes):
    return [[-pushes * id_] * 2 for id_ in range(60)]


def build_release(package):
    if subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=ROOT).returncode != 0:
        pytest.skip(f"needs the commit {RELEASE} in git's history")
    package.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=package.parent) as scratch:
        source = subprocess.check_output(["git", "archive", "--prefix=source/", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=source, cwd=scratch, check=True)
        install = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps"]
        install += ["--config-settings=setup-args=-Dcuda=disabled", "--target=package", "./source"]
        # meson and ninja lie beside this Python, whether or not its environment is active.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        subprocess.run(install, cwd=scratch, env=os.environ | {"PATH": path}, check=True)
        Path(scratch, "package").rename(package)


@pytest.fixture(scope="module")
def package():
    if ready := os.environ.get("EMBANK_RELEASED"):
        return Path(ready).resolve()
    cached = ROOT / "build" / f"released-{RELEASE}"
    if not cached.exists():
        build_release(cached)
    return cached


class ReleasedClient:
    """A Python process that has imported the release. Calling it evaluates an expression there."""

    def __init__(self, process):
        self._process = process

    def __call__(self, expression):
        pickle.dump(expression, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def run(self, statements):
        assert self(f"exec({statements!r})") is None


@pytest.fixture(params=[1, 3], ids=["node", "cluster"])
def nodes(request, new_cluster):
    return new_cluster(request.param, durable=True, proxies=True)


@pytest.fixture
def released(package, nodes):
    """The released client, connected as `store`, which is at version 1 and has the table `t`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"PYTHONPATH": str(package)}
    with subprocess.Popen([sys.executable, "-c", INTERPRETER], env=environment, **pipes) as process:
        client = ReleasedClient(process)
        assert Path(client("embank.__file__")).is_relative_to(package)
        client.run(f"store = embank.connect({nodes.address!r})" + SETUP)
        yield client


def test_tables(released):
    released.run("other = store.create_table('u', 3, initializer=embank.Constant(5))")
    assert released("sorted(store.tables())") == ["t", "u"]
    assert released("store.table('u').pull([7]).tolist()") == [[5, 5, 5]]
    assert released("store.create_table('u', 4)") == "InvalidArgumentError"
    assert released("store.drop_table('u')") == 3
    assert released("other.pull([7])") == "NotFoundError"
    assert released("list(store.status()['tables'])") == ["t"]


def test_push_and_pull(released):
    assert released(PUSH) == 2
    assert released("table.push(ids, grads, wait=False).result()") == 3
    assert released(PULL) == rows_after(2)
    bags = "embank.Bags([1, 2, 59], [0, 2, 3], combiner='sum')"
    assert released(f"table.pull({bags}).tolist()") == [[-6, -6], [-118, -118]]


def test_assign_remove_and_scan(released):
    assert released("table.assign(ids, -grads)") == 2
    assert released("table.remove(ids[::2])") == 3
    assert released("table.contains(ids).tolist()") == [False, True] * 30
    scanned = released("[(part.ids.tolist(), part.rows.tolist()) for part in table.scan()]")
    rows = sorted(pair for part in scanned for pair in zip(*part, strict=True))
    assert rows == list(enumerate(rows_after(1)))[1::2]


def test_its_calls_follow_another_clients_alters(released, nodes, connect):
    theirs = connect(nodes).table("t")
    theirs.alter(max_rows=2048)
    assert released(PUSH) == 3
    theirs.alter(dtype="float16", max_rows=None)
    assert released(PULL) == rows_after(1)
    theirs.alter(optimizer="adam")
    assert released("sorted(table.retrieve(ids).slots)") == ["m", "v"]
    theirs.alter(max_rows=2048)
    assert released("table.remove(ids[1:]), len(table)") == (7, 1)
    theirs.store.rename_table("t", "u")
    assert released(PULL) == "NotFoundError"
    assert released("len(store.table('u'))") == 1


def test_dense_parameters(released):
    released.run("dense = {f'w{n}': np.full(1, n, np.float32) for n in range(9)}")
    assert released("store.init_dense(dense, optimizer=embank.SGD(lr=2))") is True
    assert released("store.push({'t': (ids, grads)}, dense=dense)") == 3
    pulled = released("{name: value.tolist() for name, value in store.pull_dense().items()}")
    assert pulled == {f"w{n}": [-n] for n in range(9)}
    assert released(PULL) == rows_after(1)


def test_checkpoint_and_restore(released, nodes, connect):
    released(PUSH)
    assert released("store.checkpoint().version") == 2
    released(PUSH)
    assert released("[each.version for each in store.checkpoints()]") == [2]
    assert released("store.restore().version") == 2
    assert released(PULL) == rows_after(1)

    released(PUSH)
    with pytest.raises(embank.ConflictError, match="still connected"):
        connect(nodes).restore()
    connect(nodes).restore(force=True)
    assert released(PUSH) == "RolledBackError"


def test_its_restore_does_not_undo_a_newer_clients_work(released, nodes, connect):
    released("store.checkpoint().version")
    connect(nodes).table("t").push([0], [[1.0, 1.0]])
    assert released("store.restore().version") == "InvalidArgumentError"


@pytest.mark.parametrize("fault", ["cut_request", "cut_reply"])
def test_a_push_whose_connection_breaks_is_applied_once(released, nodes, fault):
    released(PUSH)
    for pushes, node in enumerate(nodes.nodes, 2):
        getattr(node.front, fault)()
        assert released(PUSH) == 1 + pushes
        assert node.front.cuts == 1
        assert released(PULL) == rows_after(pushes)


def test_it_goes_on_after_each_node_has_restarted(released, nodes):
    for pushes, node in enumerate(nodes.nodes, 1):
        node.restart()
        assert released(PUSH) == 1 + pushes
        assert released(PULL) == rows_after(pushes)


def test_a_whole_model_that_it_pickled_trains_on(released):
    torch = pytest.importorskip("torch")
    released.run("""
import embank.torch, pickle, torch
options = {"optimizer": embank.SGD(lr=1), "initializer": 1.0}
model = torch.nn.ModuleList([
    embank.torch.Embedding(store, "a", 2, padding_idx=0, vocabulary_size=3, **options),
    embank.torch.EmbeddingBag(store, "b", 2, **options).requires_grad_(False),
    embank.torch.EmbeddingCollection(store, {"c": {"dim": 2, **options}}),
]).double()
embank.torch.Optimizer(model)
""")
    model, ids = pickle.loads(released("pickle.dumps(model)")), torch.tensor([[0, 1]])
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model.zero_grad()
    (model[0](ids) + model[1](ids) + model[2]({"c": ids})["c"]).sum().backward()
    optimizer.step()
    assert model[0].weight.tolist() == [[0, 0], [0, 0], [1, 1]]
    assert (model[1](ids).tolist(), model[1](ids).dtype) == ([[1, 1]], torch.float64)
    assert model[2]({"c": ids})["c"].tolist() == [[[0, 0], [0, 0]]]
    model.load_state_dict(model.state_dict())
    model[0].store.close()

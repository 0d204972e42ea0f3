"""convert and from_pretrained: what they keep, what they refuse, and copies that are cut short."""

import contextlib
import copy
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import embank
from checks import refused, state
from data_directory import PATIENCE
from embank.torch import Embedding, EmbeddingBag, Optimizer, _copy_claims, _pretrained, convert
from layer_checks import ALL, DIM, IDS, ROWS, STARTS

SGD = embank.SGD(lr=0.5)


@pytest.fixture(autouse=True)
def _seeded_with_parts_of_three_rows(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(_pretrained, "PART_BYTES", 3 * (4 * DIM + 8))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(_copy_claims, "IDLE_POLLS", 2)


def matrix():
    return torch.randn(ROWS, DIM)


def model_of(**layers):
    return nn.ModuleDict(layers)


def assert_converts(store, model, run, **tolerance):
    """Before and after two steps, `run(model)` gives the same on embank and on torch."""
    converted = convert(copy.deepcopy(model), store, optimizer=SGD)
    results = []
    for side, optimizer in [
        (converted, Optimizer(converted)),
        (model, torch.optim.SGD(model.parameters(), lr=0.5)),
    ]:
        results.append([run(side)])
        for _ in range(2):
            optimizer.zero_grad()
            run(side).sin().sum().backward()
            optimizer.step()
            results[-1].append(run(side))
    assert_close(*results, **tolerance)
    return converted


def test_layers_are_swapped_in_place_and_named_by_path(shared_store):
    model = model_of(a=nn.Embedding(ROWS, DIM), b=nn.Sequential(nn.EmbeddingBag(5, 2, mode="sum")))
    weight = model.a.weight
    assert convert(model.eval(), shared_store, optimizer=SGD) is model
    assert shared_store.tables() == ["a", "b.0"]
    assert (list(model.parameters()), model.state_dict(), model.a.training) == ([], {}, False)
    assert (model.a.num_embeddings, model.b[0].table.spec.combiner) == (ROWS, "sum")
    assert torch.equal(model.a(ALL), weight)
    with refused(shared_store, match="vocabulary"):
        model.a(ALL + 1)
    assert not model.requires_grad_(False).a(ALL).requires_grad
    with pytest.raises(AttributeError, match="rows are in the store"):
        _ = model.a.weight


def test_a_model_that_is_one_layer(shared_store):
    assert_converts(shared_store, nn.Embedding(ROWS, DIM, sparse=True), lambda layer: layer(IDS))
    convert(nn.Embedding(2, 2), shared_store, prefix="second/")
    assert shared_store.tables() == ["embedding", "second/embedding"]


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_the_options_of_bags_are_kept(shared_store, mode):
    layer = nn.EmbeddingBag(ROWS, DIM, mode=mode, include_last_offset=True, padding_idx=-ROWS)
    weights = torch.rand(len(IDS)) if mode == "sum" else None
    assert_converts(shared_store, layer, lambda layer: layer(IDS, STARTS, weights))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_are_bags(shared_store, layout):
    ids, weights = (
        torch.nested.nested_tensor([*values.split([3, 0, 5])], layout=layout)
        for values in (IDS, torch.rand(len(IDS)))
    )
    layer = nn.EmbeddingBag(ROWS, DIM, mode="sum")
    expected = layer(IDS, torch.tensor([0, 3, 3]), torch.cat(weights.unbind()))
    assert_close(convert(layer, shared_store)(ids, per_sample_weights=weights), expected)


def test_a_padding_row_keeps_its_values(shared_store):
    layer = nn.Embedding.from_pretrained(matrix(), freeze=False, padding_idx=3)
    converted = assert_converts(shared_store, layer, lambda layer: layer(IDS))
    assert converted(ALL[3]).all()
    assert torch.equal(convert(copy.deepcopy(layer), shared_store, SGD)(ALL), converted(ALL))


def test_tied_layers_share_a_table_and_frozen_ones_stay(shared_store):
    padded, bags = nn.Embedding(ROWS, DIM, padding_idx=3), nn.EmbeddingBag(ROWS, DIM)
    bags.weight = padded.weight
    frozen = nn.Embedding.from_pretrained(matrix())
    model = model_of(padded=padded, again=padded, bags=bags, frozen=frozen)

    def run(model):
        return model.padded(IDS) * model.frozen(IDS) + model.again(IDS) + model.bags(IDS[None])

    converted = assert_converts(shared_store, model, run)
    assert converted.again is converted.padded
    steps = {name: shared_store.table(name).steps for name in shared_store.tables()}
    assert steps == {"padded": 2, "frozen": 0}


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [(torch.float16, "float16"), (torch.bfloat16, "bfloat16"), (torch.float64, "float32")],
)
def test_the_dtype_is_kept(shared_store, dtype, stored):
    layer = nn.Embedding(ROWS, DIM).to(dtype)
    assert torch.equal(convert(layer, shared_store, prefix="exact")(ALL), layer.weight)
    error = 8 * torch.finfo(getattr(torch, stored)).eps
    converted = assert_converts(shared_store, layer, lambda each: each(ALL), atol=error, rtol=error)
    assert converted.table.spec.dtype == stored


class Scaled(nn.Embedding):
    def forward(self, input):
        return 2 * super().forward(input)


def with_hook():
    layer = nn.Embedding(ROWS, DIM)
    layer.register_forward_hook(lambda *_: None)
    return layer


def with_nan():
    return nn.Embedding.from_pretrained(matrix().index_fill(0, ALL[7], torch.nan))


OBSTACLES = {
    "max_norm": lambda: nn.Embedding(ROWS, DIM, max_norm=1),
    "scale_grad_by_freq": lambda: nn.EmbeddingBag(ROWS, DIM, scale_grad_by_freq=True),
    'mode="max"': lambda: nn.EmbeddingBag(ROWS, DIM, mode="max"),
    "forward method": lambda: Scaled(ROWS, DIM),
    "plain weight": lambda: nn.utils.parametrizations.weight_norm(nn.Embedding(ROWS, DIM)),
    "hooks": with_hook,
    "row 7": with_nan,
    "meta device": lambda: nn.Embedding(ROWS, DIM, device="meta"),
    "with rows": lambda: nn.Embedding(0, DIM),
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_what_cannot_be_kept_is_refused_before_any_change(shared_store, cause):
    model = model_of(good=nn.Embedding(ROWS, DIM), bad=OBSTACLES[cause]())
    layers = list(model.values())
    with refused(shared_store, match=f"'bad'.*{cause}"):
        convert(model, shared_store)
    assert list(model.values()) == layers
    convert(model, shared_store, exclude="bad")
    assert (type(model.good), model.bad) == (Embedding, layers[1])


def test_weights_shared_with_what_stays_in_torch_are_refused(shared_store):
    model = model_of(words=nn.Embedding(ROWS, DIM), head=nn.Linear(DIM, ROWS))
    model.head.weight = model.words.weight
    with refused(shared_store, match="tied to 'head.weight'"):
        convert(model, shared_store)
    model.head.weight = nn.Parameter(model.words.weight.data)
    with refused(shared_store, match="shares memory with 'head.weight'"):
        convert(model, shared_store)
    with refused(shared_store, match="'typo'"):
        convert(model, shared_store, exclude=["words", "typo"])


def test_a_restart_keeps_what_was_trained(embedded):
    def start():
        return convert(model_of(a=nn.Embedding(ROWS, DIM)), embedded.open(), SGD).a

    layer = start()
    optimizer = Optimizer(layer)
    layer(IDS).sum().backward()
    optimizer.step()
    before = state(embedded.store)
    embedded.crash()
    assert state(start().store) == before
    with torch.device("meta"):
        model = model_of(a=nn.Embedding(ROWS, DIM))
    assert convert(model, embedded.store, SGD).a(ALL).is_cpu


def test_a_table_made_otherwise_is_left_as_it_is(shared_store):
    table = shared_store.create_table("a", DIM, initializer=embank.Ones())
    options = {"initializer": embank.Ones()}
    with pytest.warns(UserWarning, match="none of the model's weights"):
        model = convert(model_of(a=nn.Embedding(ROWS, DIM, padding_idx=0)), shared_store, **options)
    assert (model.a(ALL[:2]).sum(1).tolist(), len(table)) == ([0, DIM], 0)
    with refused(shared_store, match="dim"):
        convert(model_of(new=nn.Embedding(2, 2), a=nn.Embedding(2, 2)), shared_store)


def test_an_imported_table_keeps_its_rows_and_takes_the_layers_options(tmp_path):
    weights = matrix()
    np.save(tmp_path / "a.npy", weights.numpy())
    embank.import_checkpoint("npy", tmp_path / "a.npy", tmp_path / "imported")
    rule = embank.Adagrad(lr=0.5)
    for make in (
        lambda store: convert(model_of(a=nn.EmbeddingBag(ROWS, DIM, mode="sum")), store, rule).a,
        lambda store: EmbeddingBag.from_pretrained(
            store, "a", matrix(), mode="sum", optimizer=rule
        ),
        lambda store: EmbeddingBag(store, "a", DIM, mode="sum", optimizer=rule),
    ):
        with embank.open(restore=tmp_path / "imported") as store:
            layer = make(store)
            assert torch.equal(layer(ALL.view(-1, 1)), weights)
            spec = layer.table.spec
            assert (spec.imported, spec.combiner, spec.optimizer) == (False, "sum", rule)


def test_from_pretrained_starts_frozen_and_takes_any_matrix(shared_store):
    weights = matrix()
    forms = [weights, nn.Parameter(weights), np.asfortranarray(weights.double()), weights.tolist()]
    for number, form in enumerate(forms):
        layer = Embedding.from_pretrained(shared_store, f"t{number}", form)
        assert torch.equal(layer(ALL), weights)
        assert not layer(ALL).requires_grad
    options = {"freeze": False, "mode": "sum", "padding_idx": -5}
    ours = EmbeddingBag.from_pretrained(shared_store, "bags", weights, **options)(IDS, STARTS)
    assert_close(ours, nn.EmbeddingBag.from_pretrained(weights, **options)(IDS, STARTS))
    assert ours.requires_grad


def test_from_pretrained_refuses_before_any_change(shared_store):
    for weights, options, cause in [
        (torch.ones(3), {}, "matrix"),
        (torch.ones(3, 2, dtype=torch.complex64), {}, "real numbers"),
        (matrix().to_sparse(), {}, "sparse"),
        (matrix(), {"padding_idx": ROWS}, "padding_idx"),
        (matrix(), {"vocabulary_size": ROWS - 1}, "do not fit"),
        (np.full((2, 2), 1e300), {}, "too large for float32"),
        (torch.full((2, 2), 1e5), {"dtype": "float16"}, "too large for float16"),
    ]:
        with refused(shared_store, match=cause):
            Embedding.from_pretrained(shared_store, "t", weights, **options)
    with pytest.raises(TypeError, match="dtpye"):
        Embedding.from_pretrained(shared_store, "t", matrix(), dtpye="float16")
    assert shared_store.tables() == []


@contextlib.contextmanager
def before_part(number, action):
    """Runs `action` just before this thread assigns that part. Gives the size of each part."""
    assign, sizes, thread = embank.Table.assign, [], threading.current_thread()

    def watched(table, ids, rows):
        if threading.current_thread() is thread:
            sizes.append(len(ids))
            if len(sizes) == number:
                action()
        return assign(table, ids, rows)

    with mock.patch.object(embank.Table, "assign", watched):
        yield sizes


def test_an_interrupted_copy_leaves_nothing(shared_store):
    name = "é" * 127
    interrupt = mock.Mock(side_effect=KeyboardInterrupt)
    with before_part(3, interrupt) as sizes, pytest.raises(KeyboardInterrupt):
        Embedding.from_pretrained(shared_store, name, matrix())
    assert (sizes, shared_store.tables()) == ([3, 3, 3], [])


def kill_a_copy(store, part):
    """A real process, which dies with no chance to clean up."""
    if (child := os.fork()) == 0:
        try:
            with before_part(part, lambda: os.kill(os.getpid(), signal.SIGKILL)):
                Embedding.from_pretrained(store, "t", np.ones((ROWS, DIM), np.float32))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.usefixtures("impatient")
def test_a_copy_whose_process_is_killed_is_made_again(served):
    store, weights = served.open(), matrix()
    kill_a_copy(store, part=4)
    kill_a_copy(store, part=2)
    served.crash()
    store = served.open()
    with refused(store, match="cut short"):
        Embedding(store, "t", DIM, vocabulary_size=ROWS)
    assert torch.equal(Embedding.from_pretrained(store, "t", weights)(ALL), weights)
    assert store.tables() == ["t"]


def test_a_checkpoint_of_half_a_copy_is_not_trusted(embedded):
    store, weights = embedded.open(), matrix()
    with before_part(3, store.checkpoint):
        Embedding.from_pretrained(store, "t", matrix())
    store.restore()
    assert torch.equal(Embedding.from_pretrained(store, "t", weights)(ALL), weights)
    store.restore()
    store.table("t").push([0], torch.ones(1, DIM))
    with pytest.raises(embank.InvalidArgumentError, match="trained since"):
        Embedding.from_pretrained(store, "t", weights)
    assert (len(store.table("t")), len(store.tables())) == (6, 2)


def test_of_many_who_copy_at_once_one_does(new_store):
    store, start = new_store(), threading.Barrier(4, timeout=PATIENCE)
    version = store.version

    def copy_in(value):
        start.wait()
        return Embedding.from_pretrained(store, "t", torch.full((ROWS, DIM), value))(ALL)

    with ThreadPoolExecutor(4) as threads:
        seen = torch.stack(list(threads.map(copy_in, [1.0, 2.0, 3.0, 4.0])))
    assert len(seen.unique()) == 1
    assert store.tables() == ["t"]
    assert store.version <= version + 1 + 4 + 2 * 4  # The table, its parts, and claims.


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("rival", ["finishes", "dies"])
def test_a_rival_who_comes_between_the_look_and_the_claim(serve, connect, rival):
    node, ours, theirs = serve(), matrix(), matrix()
    store, other = connect(node), connect(node)

    def create_table(name, dim, **options):
        del store.create_table
        if rival == "finishes":
            Embedding.from_pretrained(other, "t", theirs)
        else:
            other.create_table(name, dim, vocabulary_size=1)
        return store.create_table(name, dim, **options)

    store.create_table = create_table
    rows = Embedding.from_pretrained(store, "t", ours)(ALL)
    assert torch.equal(rows, theirs if rival == "finishes" else ours)
    assert store.tables() == ["t"]


@pytest.mark.usefixtures("impatient")
def test_a_copier_that_stalled_gives_way(serve, connect):
    store, weights = connect(serve()), matrix()
    parts = _pretrained.Pretrained._parts

    def stall(source):
        for number, part in enumerate(parts(source)):
            if number == 2 and "t" in store.tables():
                with mock.patch.object(_pretrained.Pretrained, "_parts", parts):
                    Embedding.from_pretrained(store, "t", weights)
            yield part

    with mock.patch.object(_pretrained.Pretrained, "_parts", stall):
        assert torch.equal(Embedding.from_pretrained(store, "t", matrix())(ALL), weights)


def test_a_cap_loses_no_pretrained_row_in_silence():
    weights = torch.ones(20_000, 2)
    with embank.open() as store:
        with pytest.raises(embank.InvalidArgumentError, match="max_rows of 19999"):
            embank.torch.Embedding.from_pretrained(store, "a", weights, max_rows=19_999)
        with pytest.warns(UserWarning, match="evicted"):
            embank.torch.Embedding.from_pretrained(store, "b", weights, max_rows=20_000)
        embank.torch.Embedding.from_pretrained(store, "c", weights, max_rows=24_000)
        assert (store.tables(), len(store.table("c"))) == (["b", "c"], 20_000)

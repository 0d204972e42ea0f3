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
from data_directory import PATIENCE, eventually
from embank._drafts import Draft
from embank._pretrained import matrix as pretrained
from embank._pretrained import turns
from embank.torch import Embedding, EmbeddingBag, Optimizer, convert
from layer_checks import ALL, DIM, IDS, ROWS, STARTS
from mid_copy import drafted_rows, signal_self

SGD = embank.SGD(lr=0.5)


@pytest.fixture(autouse=True)
def _seeded_with_parts_of_three_rows(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(pretrained, "PART_BYTES", 3 * (4 * DIM + 8))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(turns, "IDLE_POLLS", 2)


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
    assert ([*dict(model.named_parameters())], model.a.training) == (
        ["a.weight", "b.0.weight"],
        False,
    )
    assert (model.a.num_embeddings, model.b[0].table.spec.combiner) == (ROWS, "sum")
    assert torch.equal(model.a(ALL), weight)
    with refused(shared_store, match="vocabulary"):
        model.a(ALL + 1)
    assert not model.requires_grad_(False).a(ALL).requires_grad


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


def with_attribute(name, value):
    layer = nn.Embedding(ROWS, DIM)
    setattr(layer, name, value)
    return layer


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
    "forward method": lambda: with_attribute("forward", torch.zeros_like),
    "attribute 'table'": lambda: with_attribute("table", 1),
    "plain weight": lambda: nn.utils.parametrizations.weight_norm(nn.Embedding(ROWS, DIM)),
    "hooks": with_hook,
    "row 7": with_nan,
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


def test_exclude_names_modules_of_the_model(store):
    with refused(store, match="'typo'"):
        convert(model_of(words=nn.Embedding(ROWS, DIM)), store, exclude=["words", "typo"])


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
    assign, sizes, thread = Draft.assign, [], threading.current_thread()

    def watched(draft, ids, rows):
        if threading.current_thread() is thread:
            sizes.append(len(ids))
            if len(sizes) == number:
                action()
        return assign(draft, ids, rows)

    with mock.patch.object(Draft, "assign", watched):
        yield sizes


def two_layers():
    return model_of(first=nn.Embedding(ROWS, DIM), second=nn.Embedding(ROWS, DIM))


IN_SECOND_LAYER = -(-ROWS // 3) + 2  # The number of a part.


def test_ctrl_c_leaves_no_table_and_the_model_as_it_was(shared_store):
    model = two_layers()
    with before_part(IN_SECOND_LAYER, signal_self(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        convert(model, shared_store, prefix="é" * 124)
    assert (shared_store.tables(), drafted_rows(shared_store)) == ([], {})
    assert all(type(layer) is nn.Embedding for layer in model.values())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_copy_whose_process_is_killed_is_made_again(served):
    store, weights = served.open(), matrix()
    if (child := os.fork()) == 0:
        try:
            with before_part(4, signal_self(signal.SIGKILL)):
                Embedding.from_pretrained(store, "t", np.ones((ROWS, DIM), np.float32))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert store.tables() == []
    assert torch.equal(Embedding.from_pretrained(store, "t", weights)(ALL), weights)
    eventually(lambda: not drafted_rows(store))


def test_a_copy_goes_on_across_a_kill_of_the_node(served):
    store, weights = served.open(), matrix()
    with before_part(3, lambda: (served.crash(), served.open())):
        assert torch.equal(Embedding.from_pretrained(store, "t", weights)(ALL), weights)


@pytest.mark.usefixtures("impatient")
def test_a_checkpoint_of_half_a_copy_has_none_of_its_tables(embedded):
    store, model = embedded.open(), two_layers()
    with before_part(IN_SECOND_LAYER, store.checkpoint):
        convert(two_layers(), store)
    store.restore()
    assert store.tables() == []
    weights = model.first.weight
    assert torch.equal(convert(model, store).first(ALL), weights)


def test_of_many_who_copy_at_once_one_does(new_store):
    store, start = new_store(), threading.Barrier(4, timeout=PATIENCE)

    matrices = [matrix() for _ in range(4)]

    def copy_in(worker):
        start.wait()
        with_own_table = {f"own{worker}": torch.ones(1, DIM), "t": matrices[worker]}
        embank.torch.EmbeddingCollection.from_pretrained(store, with_own_table, freeze=False)
        return store.table("t").pull(ALL)

    with (
        mock.patch.object(Draft, "assign", autospec=True, side_effect=Draft.assign) as assign,
        ThreadPoolExecutor(4) as threads,
    ):
        seen = np.stack(list(threads.map(copy_in, range(4))))
    assert len(np.unique(seen, axis=0)) == 1
    assert sum(len(call.args[1]) for call in assign.call_args_list) == ROWS + 4
    assert (len(store.tables()), drafted_rows(store)) == (5, {})


@pytest.mark.usefixtures("impatient")
def test_a_copier_that_stalls_is_passed_over_and_changes_nothing_later(serve, connect):
    node, weights = serve(), matrix()

    def take_over():
        Embedding.from_pretrained(connect(node), "t", weights)

    with before_part(3, take_over):
        assert torch.equal(Embedding.from_pretrained(connect(node), "t", matrix())(ALL), weights)


def test_what_is_not_stated_is_not_compared(shared_store):
    options = {"optimizer": "adam", "dtype": "float16", "combiner": "sum", "ttl_steps": 9}
    table = shared_store.create_table("a", DIM, vocabulary_size=ROWS + 1, **options)
    table.assign(ALL, torch.ones(ROWS, DIM))
    before = state(shared_store)
    for layer in (
        Embedding.from_pretrained(shared_store, "a", matrix()),
        convert(model_of(a=nn.Embedding(ROWS, DIM)), shared_store).a,
    ):
        assert (layer(ALL) == 1).all()
    assert state(shared_store) == before
    with refused(shared_store, match="optimizer"):
        Embedding.from_pretrained(shared_store, "a", matrix(), optimizer="sgd")
    with refused(shared_store, match="vocabulary_size"):
        Embedding.from_pretrained(shared_store, "a", torch.ones(ROWS + 2, DIM))


def test_a_cap_loses_no_pretrained_row_in_silence(monkeypatch):
    monkeypatch.undo()  # Parts of three rows would take seconds.
    weights = torch.ones(20_000, 2)
    with embank.open() as store:
        with pytest.raises(embank.InvalidArgumentError, match="max_rows of 19999"):
            embank.torch.Embedding.from_pretrained(store, "a", weights, max_rows=19_999)
        with pytest.warns(UserWarning, match="evicted"):
            embank.torch.Embedding.from_pretrained(store, "b", weights, max_rows=20_000)
        embank.torch.Embedding.from_pretrained(store, "c", weights, max_rows=24_000)
        assert (store.tables(), len(store.table("c"))) == (["b", "c"], 20_000)


def test_a_sparse_layer_says_so_and_still_trains_under_ddp(store, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = convert(nn.Sequential(nn.Embedding(ROWS, DIM, sparse=True)), store)
    assert model[0].sparse
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        wrapped(IDS).sum().backward()
        torch.optim.SparseAdam(model.parameters()).step()
    finally:
        torch.distributed.destroy_process_group()
    assert model[0].table.steps == 1

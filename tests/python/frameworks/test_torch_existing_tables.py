"""torch's layers take a table as it is, and follow it through an alter."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing import assert_close

import embank
import imported_table
from embank.torch import Embedding, EmbeddingBag, EmbeddingCollection, Feature, Optimizer

ONE, BAG = torch.tensor([1]), torch.tensor([[1, 2]])
SGD, ADAM = embank.SGD(lr=0.5), embank.Adam(lr=0.001)
TRAINERS = {
    "optimizer": embank.Adagrad(lr=0.5),
    "dtype": "float16",
    "combiner": "sum",
    "vocabulary_size": 10,
    "ttl_steps": 100,
}


def movement(layer, optimizer, midway=lambda: None):
    """Takes a step with a gradient of 1, which moves a row by the rate under SGD and Adam alike."""
    output = layer(ONE)
    before = output.item()
    output.sum().backward()
    midway()
    optimizer.step()
    return pytest.approx(before - layer.table.pull(ONE).item(), rel=0.01)


def trainer(store):
    layer = Embedding(store, "t", 1, optimizer=SGD, initializer="zeros")
    return layer, Optimizer(layer)


@pytest.fixture(params=["same client", "other client"])
def clients(request, shared_node, connect):
    """The trainer's store, and the one that alters."""
    if request.param == "same client":
        with embank.open() as store:
            yield store, store
        return
    store = connect(shared_node)
    for name in store.tables():
        store.drop_table(name)
    yield store, connect(shared_node)


def test_a_layer_without_an_optimizer_trains_at_the_tables_rate(new_store):
    store = new_store('[tables.t]\ndim = 1\noptimizer = { kind = "sgd", lr = 0.5 }')
    layer = Embedding(store, "t", 1)
    assert movement(layer, Optimizer(layer)) == 0.5


def test_readers_repeat_none_of_the_trainers_options(shared_store):
    table = shared_store.create_table("t", 2, **TRAINERS)
    spec, version, rows = table.spec, shared_store.version, torch.from_numpy(table.pull(BAG))
    layer = Embedding(shared_store, "t", 2, padding_idx=-1, optimizer=None)
    assert (layer.num_embeddings, layer.padding_idx) == (10, 9)
    assert_close(EmbeddingBag(shared_store, "t", 2, combiner="sum")(BAG), rows.sum(1))
    assert_close(EmbeddingBag(shared_store, "t", 2)(BAG), rows.mean(1))
    features = {"f": Feature("t", padding_idx=-8)}
    collection = EmbeddingCollection(shared_store, {"t": 2}, features)
    assert_close(collection({"f": embank.Bags([1, 2], [0, 2])})["f"], rows[:, 0])
    assert (table.spec, shared_store.version) == (spec, version)
    for dim, options in (3, {}), (2, {"optimizer": "adam"}), (2, {"combiner": "mean"}):
        with pytest.raises(embank.InvalidArgumentError, match=next(iter(options), "dim")):
            EmbeddingBag(shared_store, "t", dim, **options)


def test_a_reader_leaves_an_imported_table_to_its_trainer(tmp_path):
    with embank.open(restore=imported_table.build(tmp_path, combiner="sqrtn")) as store:
        EmbeddingBag(store, "t", 4, mode="sum")(BAG)
        EmbeddingCollection(store, {"t": 4}, {"f": Feature("t", mode="sum")})
        assert store.table("t").spec.imported
        EmbeddingCollection(store, {"t": 4}, optimizer=ADAM)
        spec = store.table("t").spec
        assert (spec.imported, spec.optimizer, spec.combiner) == (False, ADAM, "sqrtn")


def test_layers_that_pool_differently_may_create_one_table_at_once(clients):
    store, other = clients
    create = store.create_table

    def overtaken(*args, **options):
        type(other).create_table(other, "t", 1, combiner="sqrtn")
        return create(*args, **options)

    with mock.patch.object(store, "create_table", overtaken):
        layer = EmbeddingBag(store, "t", 1, mode="sum", optimizer=SGD)
    assert (layer.mode, layer.table.spec.combiner) == ("sum", "sqrtn")


@pytest.mark.parametrize("when", ["between steps", "before the push"])
def test_no_step_after_an_alter_uses_the_old_rate(clients, when):
    store, other = clients
    layer, optimizer = trainer(store)
    assert movement(layer, optimizer) == 0.5

    def alter():
        other.table("t").alter(optimizer=ADAM)
        other.table("t").assign([], [], steps=0)  # Adam's first step moves a row by just its rate.

    if when == "between steps":
        alter()
    assert movement(layer, optimizer, alter if when == "before the push" else lambda: None) == 0.001
    assert optimizer.param_groups[0]["lr"] == 0.001
    optimizer.param_groups[0]["lr"] = 0.002
    assert movement(layer, optimizer) == 0.002


def test_a_rate_that_is_set_right_after_an_alter_holds(shared_store):
    layer, optimizer = trainer(shared_store)
    layer.table.alter(optimizer=embank.SGD(lr=0.1))
    optimizer.param_groups[0]["lr"] = 0.25
    assert movement(layer, optimizer) == 0.25


SCHEDULERS = {
    "relative": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5),
    "absolute": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_schedule_goes_on_from_the_new_rate(clients, kind):
    store, other = clients
    layer, optimizer = trainer(store)
    scheduler = SCHEDULERS[kind](optimizer)
    alters = [{}, {"ttl_steps": 100}, {"optimizer": embank.SGD(lr=0.04)}, {}, {"ttl_steps": None}]
    for options, rate in zip(alters, [0.5, 0.25, 0.01, 0.005, 0.0025], strict=True):
        if options:
            other.table("t").alter(**options)
        assert movement(layer, optimizer) == rate
        scheduler.step()


@pytest.mark.parametrize("kind", SCHEDULERS)
@pytest.mark.parametrize("is_read", [False, True])
def test_a_scheduler_may_step_right_after_an_alter(shared_store, kind, is_read):
    layer, optimizer = trainer(shared_store)
    scheduler = SCHEDULERS[kind](optimizer)
    movement(layer, optimizer)
    layer.table.alter(optimizer=embank.SGD(lr=0.1))
    assert not is_read or optimizer.param_groups[0]["lr"] == 0.1
    for rate in 0.05, 0.025:
        scheduler.step()
        assert movement(layer, optimizer) == rate == optimizer.param_groups[0]["lr"]


def test_a_group_shows_what_is_pushed_after_an_alter_under_a_schedule(shared_store):
    layer, optimizer = trainer(shared_store)
    SCHEDULERS["absolute"](optimizer)
    layer.table.alter(optimizer=embank.SGD(lr=0.1))
    optimizer.param_groups[0]["lr"] = 0.25
    assert movement(layer, optimizer) == 0.25
    lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10, div_factor=2, cycle_momentum=False)
    assert movement(layer, optimizer) == 0.05 == optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_saved_schedule_follows_a_later_alter(shared_store, order):
    layer, optimizer = trainer(shared_store)
    scheduler = SCHEDULERS["absolute"](optimizer)
    saved = [(each, copy.deepcopy(each.state_dict())) for each in (optimizer, scheduler)]
    layer.table.alter(optimizer=embank.SGD(lr=0.1))
    for each, state in saved[::order]:
        each.load_state_dict(state)
        assert optimizer.param_groups[0]["lr"] == 0.1
    for rate in 0.1, 0.05:
        assert movement(layer, optimizer) == rate
        scheduler.step()


def test_a_rate_outlasts_an_alter_that_keeps_the_kind_and_the_lr(clients):
    store, other = clients
    trainer(store)
    layer = Embedding(store, "t", 1, optimizer=embank.SGD(lr=0.25))
    optimizer = Optimizer(layer)
    for same in SGD, embank.SGD(lr=0.5, weight_decay=1e-6):
        other.table("t").alter(optimizer=same)
        assert movement(layer, optimizer) == 0.25 == layer.table.lr
    optimizer.param_groups[0]["lr"] = 0.125
    other.table("t").alter(optimizer=SGD)
    assert movement(layer, optimizer) == 0.125


def test_a_resume_across_an_alter_keeps_the_saved_rate(embedded):
    store = embedded.open('[tables.t]\ndim = 1\noptimizer = {kind = "sgd", lr = 0.5}')
    layer = Embedding(store, "t", 1)
    optimizer = Optimizer(layer)
    optimizer.param_groups[0]["lr"] = 0.05
    movement(layer, optimizer)
    embank.torch.save(store, optimizer.state_dict())
    layer.table.alter(optimizer=embank.SGD(lr=0.1))
    assert movement(layer, optimizer) == 0.1
    optimizer.load_state_dict(embank.torch.load(store))
    assert optimizer.param_groups[0]["lr"] == 0.05
    assert movement(layer, optimizer) == 0.05


def test_a_saved_rate_holds_only_for_the_optimizer_that_it_was_meant_for(shared_store):
    layer, optimizer = trainer(shared_store)
    optimizer.param_groups[0]["lr"] = 0.25
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    released = copy.deepcopy(state)
    del released["param_groups"][0]["optimizer"]

    def rate_after_loading(saved):
        resumed = Optimizer(layer)
        resumed.load_state_dict(saved)
        return movement(layer, resumed)

    assert (rate_after_loading(state), rate_after_loading(released)) == (0.25, 0.25)
    layer.table.alter(max_rows=1000)
    assert rate_after_loading(state) == 0.25
    layer.table.alter(optimizer=embank.SGD(lr=0.125))
    assert (rate_after_loading(state), rate_after_loading(released)) == (0.125, 0.125)


def test_a_pickled_trainer_follows_an_alter_that_it_missed(serve, connect):
    store = connect(serve())
    pickled = pickle.dumps(trainer(store))
    store.table("t").alter(optimizer=embank.SGD(lr=0.125))
    assert movement(*pickle.loads(pickled)) == 0.125


def test_layers_follow_the_combiner_and_the_vocabulary(clients):
    store, other = clients
    fixed = EmbeddingBag(store, "t", 2, vocabulary_size=10, padding_idx=-1)
    collection, bags = EmbeddingCollection(store, {"t": 2}), {"t": embank.Bags([1, 2], [0, 2])}
    rows = torch.from_numpy(fixed.table.pull(BAG))
    other.table("t").alter(combiner="sum", vocabulary_size=20)
    assert_close(collection(bags)["t"], rows.sum(1))
    other.table("t").alter(combiner="sqrtn")
    collection.prefetch(bags)
    assert_close(collection(bags)["t"], rows.sum(1) / 2**0.5)
    assert_close(fixed(BAG), rows.mean(1))
    assert (fixed.num_embeddings, fixed.padding_idx) == (20, 9)


def test_a_layer_on_a_renamed_table_says_so(clients):
    store, other = clients
    layer, optimizer = trainer(store)
    layer(ONE).sum().backward()
    other.rename_table("t", "new")
    for call in optimizer.step, lambda: layer(ONE):
        with pytest.raises(embank.NotFoundError, match="'t'"):
            call()
    assert store.tables() == ["new"]
    layer = Embedding(store, "new", 1)
    assert movement(layer, Optimizer(layer)) == 0.5

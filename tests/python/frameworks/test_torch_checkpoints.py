"""torch's layers on a checkpoint: they read its rows, and never learn."""

import copy
import dataclasses
import gc
import os
import pickle
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import embank
from data_directory import PATIENCE, eventually, settings
from embank import _lease
from embank._checkpoint_info import Location
from embank.torch import Embedding, EmbeddingBag, EmbeddingCollection, Feature, Optimizer, convert

ROWS = torch.arange(24.0).view(6, 4)
IDS = torch.tensor([[1, 2], [5, 0]])


def fill(store):
    """Gives a view of ROWS. The live table has moved on since."""
    options = {"optimizer": embank.SGD(lr=1), "combiner": "sum", "vocabulary_size": 6}
    table = store.create_table("t", 4, **options)
    table.assign(range(6), ROWS)
    saved = store.checkpoint(full=True)
    table.assign(range(6), -ROWS)
    return store.at(saved)


@pytest.fixture
def store(embedded):
    return embedded.open(settings(checkpoint={"keep": 1}))


@pytest.fixture
def view(store):
    return fill(store)


def prune(store):
    for _ in range(2):
        store.table("t").push([0], torch.ones(1, 4))
        store.checkpoint(full=True)


@pytest.mark.parametrize("by_path", [False, True])
def test_every_layer_reads_the_checkpoints_rows(directory, by_path):
    view = fill(directory.open())
    view = embank.Checkpoint(view.path) if by_path else view
    features = {"rows": "t", "bags": Feature("t", mode="mean")}
    collection = EmbeddingCollection(view, {"t": 4}, features)
    bag = EmbeddingBag(view, "t", 4, mode="sum", optimizer=embank.Adam(), ttl_steps=5)
    bag.prefetch(IDS)
    with mock.patch.object(bag.store._reader, "_pull_for_layers", side_effect=AssertionError):
        prefetched = bag(IDS)
    outputs = [
        (Embedding(view, "t", 4, padding_idx=-1)(IDS), ROWS[IDS] * (IDS != 5)[..., None]),
        (Embedding(view, "t", 4, max_sequence_length=1)(IDS), ROWS[IDS[:, :1]]),
        (prefetched, ROWS[IDS].sum(1)),
        (collection({"rows": IDS})["rows"], ROWS[IDS]),
        (collection({"bags": IDS})["bags"], ROWS[IDS].mean(1)),
    ]
    for got, expected in outputs:
        assert_close(got, expected)
        assert not got.requires_grad


def test_convert_and_from_pretrained_take_the_checkpoints_tables(view):
    other = torch.zeros(6, 4)
    model = convert(nn.ModuleDict({"t": nn.EmbeddingBag(6, 4)}), view, embank.Adam())
    assert_close(model["t"](IDS), ROWS[IDS].mean(1))
    assert_close(Embedding.from_pretrained(view, "t", other)(IDS), ROWS[IDS])
    collection = EmbeddingCollection.from_pretrained(view, {"t": other})
    assert_close(collection({"t": IDS})["t"], ROWS[IDS])
    with pytest.raises(embank.InvalidArgumentError, match="frozen"):
        Embedding.from_pretrained(view, "t", other, freeze=False)
    with pytest.raises(embank.NotFoundError, match="'u' is not in the checkpoint"):
        convert(nn.ModuleDict({"u": nn.Embedding(6, 4)}), view)


def test_what_a_checkpoint_cannot_do_is_refused(view):
    with pytest.raises(embank.NotFoundError, match="'u' is not in the checkpoint"):
        Embedding(view, "u", 4)
    with pytest.raises(embank.InvalidArgumentError, match=r"'t'.*dim"):
        EmbeddingCollection(view, {"t": 3})
    with pytest.raises(embank.InvalidArgumentError, match=r"'t'.*frozen.*store\.load"):
        Embedding(view, "t", 4).requires_grad_(True)
    with pytest.raises(embank.InvalidArgumentError, match="must be a store"):
        Embedding(view.path, "t", 4)


@pytest.mark.parametrize("with_student", [False, True])
def test_training_passes_over_the_frozen_layers(store, view, with_student):
    model = nn.ModuleDict({"teacher": Embedding(view, "t", 4), "head": nn.Linear(4, 1)})
    if with_student:
        model["student"] = Embedding(store, "t", 4)
    sparse = Optimizer(model)
    scheduler, scaler = torch.optim.lr_scheduler.StepLR(sparse, 1), torch.amp.GradScaler("cpu")
    dense = torch.optim.SGD(model.parameters(), 1)
    model.requires_grad_(False).requires_grad_(True)
    weight, ids = model["head"].weight.detach().clone(), torch.tensor([1])
    loss = model["head"](model["teacher"](ids)).sum()
    scaler.scale(loss + model["student"](ids).sum() if with_student else loss).backward()
    for optimizer in dense, sparse:
        scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    sparse.load_state_dict(sparse.state_dict())
    assert len(sparse.param_groups) == with_student
    assert_close(model["head"].weight, weight - ROWS[ids])
    assert_close(model["teacher"](ids), ROWS[ids])
    assert not model["teacher"].requires_grad
    assert_close(torch.from_numpy(store.table("t").pull(ids)), -ROWS[ids] - int(with_student))


def test_a_layer_keeps_its_checkpoint_for_as_long_as_it_lives(store):
    with fill(store) as view:
        layer = copy.deepcopy(Embedding(view, "t", 4))
    gc.collect()
    prune(store)
    assert os.path.isdir(view.path)
    assert_close(layer(IDS), ROWS[IDS])
    del layer
    gc.collect()
    prune(store)
    eventually(lambda: not os.path.isdir(view.path))


def test_a_layer_renews_the_lease_of_a_checkpoint_that_only_the_node_sees(served, monkeypatch):
    store = served.open()
    view = fill(store)
    view._location = dataclasses.replace(view._location, path="/on/another/machine")
    monkeypatch.setattr(_lease, "RENEWAL_SECONDS", 0.01)
    layer = Embedding(view, "t", 4)
    store.close()
    renewed, real = threading.Event(), Location.open
    monkeypatch.setattr(Location, "open", lambda self: (real(self), renewed.set())[0])
    assert renewed.wait(PATIENCE)
    assert_close(layer(IDS), ROWS[IDS])
    del layer
    gc.collect()
    eventually(lambda: "embank-lease" not in [each.name for each in threading.enumerate()])


def test_a_layer_works_after_pickling_forking_and_compiling(view):
    layer = EmbeddingBag(view, "t", 4, mode="sum")
    expected = ROWS[IDS].sum(1)
    assert_close(torch.compile(lambda ids: layer(ids) * 2, backend="eager")(IDS), expected * 2)
    unpickled = pickle.loads(pickle.dumps(layer))
    assert_close(unpickled(IDS), expected)
    assert not unpickled.requires_grad
    loader = torch.utils.data.DataLoader(
        [IDS], batch_size=None, collate_fn=layer, num_workers=1, multiprocessing_context="fork"
    )
    assert_close(list(loader), [expected])

"""A deep copy shares its original's rows, and so only one of the two goes on with them."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import embank
import embank.torch
from embank.torch import Embedding

IDS = torch.tensor([1, 2])
STALE = r"changed since the copy.*to_torch"


def build(store, name="t", **options):
    return nn.Sequential(Embedding(store, name, 2, **options), nn.Linear(2, 1))


def step(*models):
    optimizer = torch.optim.SGD(nn.ModuleList(models).parameters(), lr=0.5)
    optimizer.zero_grad()
    sum(model(IDS).sum() for model in models).backward()
    optimizer.step()


@pytest.mark.parametrize("trained", [0, 1])
def test_whichever_side_trains_on_leaves_the_others_stale(shared_store, trained):
    sides = [build(shared_store, vocabulary_size=4)]
    sides += [copy.deepcopy(sides[0]), copy.deepcopy(sides[0])]
    assert torch.equal(sides[0](IDS), sides[1](IDS))
    model = sides.pop(trained)
    step(model)
    step(model)
    for stale in *sides, copy.deepcopy(sides[0]):
        with pytest.raises(embank.Error, match=STALE):
            stale(IDS)
        with pytest.raises(embank.Error, match=STALE):
            stale[0].weight.sum()
        with pytest.raises(embank.Error, match=STALE):
            embank.torch.to_torch(stale)
        with pytest.raises(embank.Error, match="other rows"):
            model.load_state_dict(stale.state_dict())
    sides[0].load_state_dict(model.state_dict())
    assert torch.equal(sides[0](IDS), model(IDS))


def test_layers_that_mean_to_share_rows_are_no_copies(embedded_store):
    model, frozen = build(embedded_store), build(embedded_store, "frozen")
    frozen[0].requires_grad_(False)
    twin, shallow, best = build(embedded_store), copy.copy(model), copy.deepcopy(frozen)
    before = best(IDS)
    step(model, frozen)
    assert torch.equal(shallow(IDS), model(IDS))
    assert torch.equal(twin[0](IDS), model[0](IDS))
    assert torch.equal(best(IDS), before)
    step(*copy.deepcopy([model, twin]))


def test_clones_cannot_both_train(embedded_store):
    model = build(embedded_store)
    clones, before = [copy.deepcopy(model), copy.deepcopy(model)], model(IDS)
    with pytest.raises(embank.Error, match="cannot both be trained"):
        step(*clones)
    assert torch.equal(model(IDS), before)
    optimizers = [embank.torch.Optimizer(each) for each in clones]
    (clones[0](IDS) + clones[1](IDS)).sum().backward()
    optimizers[0].step()
    with pytest.raises(embank.Error, match=STALE):
        optimizers[1].step()


@pytest.mark.parametrize("options", [{}, {"vocabulary_size": 4}])
def test_an_averaged_model_is_refused(embedded_store, options):
    model = build(embedded_store, **options)
    averaged = torch.optim.swa_utils.AveragedModel(model)
    step(model)
    trained = model(IDS)
    with pytest.raises(embank.Error, match=STALE):  # noqa: PT012
        averaged.update_parameters(model)
        averaged(IDS)
    assert torch.equal(model(IDS), trained)


def test_an_edit_of_a_copy_does_not_reach_the_original(embedded_store):
    model = build(embedded_store, vocabulary_size=4)
    clone, before = copy.deepcopy(model), model(IDS)
    with pytest.raises(embank.Error, match="cannot be edited"):
        clone[0].weight.data.zero_()
    assert torch.equal(model(IDS), before)
    model[0].weight.data.zero_()
    with pytest.raises(embank.Error, match=STALE):
        clone(IDS)


def test_a_load_takes_the_rows_from_one_copy_and_gives_them_to_another(embedded):
    store = embedded.open()
    model = build(store)
    step(model)
    best, expected = copy.deepcopy(model), model(IDS)
    embank.torch.save(store, {}, tag="best")
    step(model)
    latest = copy.deepcopy(model)
    embank.torch.load(store, "best")
    assert torch.equal(best(IDS), expected)
    assert torch.equal(model[0](IDS), best[0](IDS))
    with pytest.raises(embank.Error, match=STALE):
        latest(IDS)


def test_a_model_on_an_embedded_store_is_not_pickled(embedded_store):
    model = build(embedded_store)
    with pytest.raises(embank.Error, match=r"embedded store.*embank\.torch\.save"):
        torch.save(model, io.BytesIO())
    with pytest.raises(pickle.PicklingError):
        pickle.dumps(embank.torch.Optimizer(model))

"""A table that states no optimizer trains as the model's own would train an `nn.Embedding`.

Every batch names every row, since a table updates only those that are named.
"""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedules

import embank
import embank.torch

ROWS, DIM = 6, 3


class Subclass(optim.AdamW):
    pass


class Overriding(optim.SGD):
    def step(self, closure=None):
        """It follows no rule of torch's."""


@pytest.fixture
def twins():
    with embank.open() as store:
        yield make_twins(store)


def make_twins(store, **options):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Embedding(ROWS, DIM, **options), nn.Linear(DIM, 1))
    return plain, embank.torch.convert(copy.deepcopy(plain), store)


def train(model, optimizer, scheduler=None, steps=6):
    for step in range(steps):
        optimizer.zero_grad()
        ids = torch.arange(ROWS + step) % ROWS
        (model(ids) - ids[:, None] / 3).square().mean().backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return optimizer


def assert_equal(plain, ours):
    ids = torch.arange(ROWS)
    with torch.no_grad():
        torch.testing.assert_close(ours[0](ids), plain[0](ids), rtol=2e-5, atol=2e-6)


OPTIMIZERS = {
    "nesterov": partial(optim.SGD, lr=0.1, momentum=0.8, nesterov=True, weight_decay=0.1),
    "dampening": partial(optim.SGD, lr=0.1, momentum=0.8, dampening=0.4, weight_decay=0.1),
    "maximize": partial(optim.SGD, lr=0.01, momentum=0.5, maximize=True, weight_decay=0.3),
    "fused sgd": partial(optim.SGD, lr=0.1, momentum=0.8, fused=True),
    "adagrad": partial(
        optim.Adagrad, lr=0.1, lr_decay=0.3, initial_accumulator_value=0.2, weight_decay=0.1
    ),
    "foreach adagrad": partial(optim.Adagrad, lr=0.1, eps=0.1, foreach=True, maximize=True),
    "adam": partial(optim.Adam, lr=0.1, eps=0.01, weight_decay=0.1),
    "amsgrad": partial(optim.Adam, lr=0.1, betas=(0.5, 0.3), amsgrad=True, foreach=True),
    "decoupled": partial(optim.Adam, lr=0.1, weight_decay=0.3, decoupled_weight_decay=True),
    "fused adamw": partial(optim.AdamW, lr=0.1, eps=0.01, fused=True),
    "tensors": lambda weights: optim.AdamW(
        weights, torch.tensor(0.1), (torch.tensor(0.8), torch.tensor(0.9)), foreach=False
    ),
    "subclass": partial(Subclass, lr=0.1, weight_decay=0.3),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_option(twins, name):
    for model in twins:
        train(model, OPTIMIZERS[name](model.parameters()))
    assert_equal(*twins)


def test_sparse_adam():
    with embank.open() as store:
        twins = make_twins(store, sparse=True)
        for model in twins:
            train(model, optim.SparseAdam(list(model[0].parameters()), lr=0.1, eps=0.01))
        assert_equal(*twins)


def sequential(optimizer):
    both = [schedules.LinearLR(optimizer, 0.1, total_iters=2), schedules.StepLR(optimizer, 2)]
    return schedules.SequentialLR(optimizer, both, [3])


SCHEDULES = {
    "one cycle": partial(schedules.OneCycleLR, max_lr=0.2, total_steps=7),
    "cyclic": partial(schedules.CyclicLR, base_lr=0.01, max_lr=0.2, step_size_up=2),
    "restarts": partial(schedules.CosineAnnealingWarmRestarts, T_0=2, eta_min=0.01),
    "from zero": partial(schedules.LambdaLR, lr_lambda=lambda step: step / 3),
    "to zero": partial(schedules.PolynomialLR, total_iters=4),
    "sequential": sequential,
}


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_costs_no_alter(twins, kind, name):
    store = twins[1][0].weight.source
    before = store.version
    for model in twins:
        optimizer = kind(model.parameters(), lr=0.1)
        train(model, optimizer, SCHEDULES[name](optimizer))
    assert_equal(*twins)
    assert store.version == before + 1 + 6


def test_options_that_are_set_by_hand(store):
    twins = make_twins(store)
    for model in twins:
        optimizer = optim.SGD(model.parameters(), lr=0.1, dampening=0.3)
        for momentum, decay in (0, 0), (0.9, 0.1), (0, 0.2), (0.5, 0):
            optimizer.param_groups[0].update(momentum=momentum, weight_decay=decay)
            train(model, optimizer, steps=2)
    assert_equal(*twins)


def test_a_later_optimizer_starts_afresh_unless_it_loads_the_state(store):
    twins = make_twins(store)
    for model in twins:
        for name in "adam", "adam", "adagrad", "nesterov", "dampening", "amsgrad":
            last = train(model, OPTIMIZERS[name](model.parameters()), steps=2)
        resumed = optim.Adam(model.parameters())
        resumed.load_state_dict(copy.deepcopy(last.state_dict()))
        train(model, resumed, steps=2).state.clear()
        train(model, resumed, steps=2)
    assert_equal(*twins)


@pytest.mark.parametrize("name", ["dampening", "adagrad", "amsgrad"])
def test_the_state_from_before_convert_becomes_the_slots(twins, name):
    plain = twins[0]
    first = train(plain, OPTIMIZERS[name](plain.parameters()), steps=3)
    with embank.open() as store:
        ours = embank.torch.convert(copy.deepcopy(plain), store)
        second = OPTIMIZERS[name](ours.parameters())
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        train(plain, first)
        train(ours, second)
        assert_equal(plain, ours)


def test_optimizers_take_turns_only_if_no_state_is_lost(twins):
    for model in twins:
        plain, momentum = (optim.SGD(model.parameters(), 0.1, each) for each in (0, 0.9))
        for optimizer in plain, momentum, plain, momentum:
            train(model, optimizer, steps=2)
    assert_equal(*twins)
    train(twins[1], optim.Adam(twins[1].parameters()), steps=1)
    with pytest.raises(embank.InvalidArgumentError, match=r"state of only one.*optimizer="):
        train(twins[1], momentum)


def test_plain_sgd_keeps_no_state(twins):
    assert not train(twins[1], optim.SGD(twins[1].parameters(), 0.1)).state


def test_the_state_stays_when_one_layer_of_a_shared_table_is_frozen():
    with embank.open() as store:
        plain, ours = make_twins(store)
        second = embank.torch.Embedding(store, ours[0].weight.table, DIM, vocabulary_size=ROWS)
        own = train(ours, optim.Adam([*ours.parameters(), *second.parameters()], 0.1))
        ours[0].requires_grad_(False)
        train(nn.Sequential(second, ours[1]), own)
        train(plain, train(plain, optim.Adam(plain.parameters(), 0.1)))
        assert_equal(plain, ours)


@pytest.mark.parametrize(
    "make",
    [
        optim.RMSprop,
        partial(Overriding, lr=0.1),
        partial(optim.Adagrad, eps=0),
        partial(optim.SGD, lr=0.1, differentiable=True),
    ],
)
def test_any_other_rule_asks_for_an_optimizer(twins, make):
    with pytest.raises(embank.InvalidArgumentError, match="optimizer="):
        train(twins[1], make(twins[1].parameters()))
    assert_equal(*twins)


def test_a_stated_optimizer_keeps_its_rule_and_its_scaled_rate():
    with embank.open() as store:
        plain, _ = make_twins(store)
        ours = nn.Sequential(
            embank.torch.Embedding.from_pretrained(
                store, "own", plain[0].weight, freeze=False, optimizer=embank.Adagrad(0.5)
            ),
            copy.deepcopy(plain[1]),
        )
        for model, optimizer in (
            (plain, optim.Adagrad(plain[0].parameters(), 0.5)),
            (ours, optim.RMSprop(ours[0].parameters(), 0.001)),
        ):
            train(model, optimizer, schedules.ExponentialLR(optimizer, 0.5))
        assert_equal(plain, ours)


@pytest.mark.parametrize("steps", [0, 2])
def test_a_save_resumes_even_from_before_the_adoption(tmp_path, steps):
    with embank.open(tmp_path) as store:
        plain, ours = make_twins(store)
        optimizer = train(ours, OPTIMIZERS["adam"](ours.parameters()), steps=steps)
        embank.torch.save(store, {"model": ours.state_dict(), "optimizer": optimizer.state_dict()})
        train(ours, optimizer)
        state = embank.torch.load(store)
        ours.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        train(ours, optimizer)
        train(plain, train(plain, OPTIMIZERS["adam"](plain.parameters()), steps=steps))
        assert_equal(plain, ours)


def test_a_job_that_states_the_adopted_optimizer_does_so_for_itself_alone(serve, connect):
    node = serve()
    first, second = connect(node), connect(node)
    layer = embank.torch.Embedding(first, "t", DIM)
    trainer = optim.Adagrad(layer.parameters(), lr=0.5)
    twin = first.create_table("twin", DIM, optimizer=embank.Adagrad(), seed=layer.table.spec.seed)

    def step(layer, optimizer, lr):
        optimizer.zero_grad()
        layer(torch.arange(ROWS)).sum().backward()
        optimizer.step()
        first.push({"twin": (torch.arange(ROWS), torch.ones(ROWS, DIM))}, lr=lr)
        assert (first.table("t").pull(range(ROWS)) == twin.pull(range(ROWS))).all()

    step(layer, trainer, 0.5)
    other = embank.torch.Embedding(second, "t", DIM, optimizer=embank.Adagrad(0.125))
    step(other, optim.SGD(other.parameters(), lr=3), 0.125)
    trainer.param_groups[0] |= {"lr": 0.25, "initial_lr": 7}
    step(layer, trainer, 0.25)
    assert first.table("t").spec.follows_trainer


def test_an_optimizer_that_was_stated_after_the_save_is_stated_again(tmp_path):
    with embank.open(tmp_path) as store:
        table = store.create_table("t", 2)
        embank.torch.save(store, {})
        store.create_table("t", 2, optimizer=embank.SGD())
        embank.torch.load(store)
        assert not table.spec.follows_trainer

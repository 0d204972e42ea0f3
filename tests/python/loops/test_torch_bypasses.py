"""What reaches a weight or its optimizer's state without asking the handle."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import embank
from embank.torch import convert

ROWS, DIM = 6, 3
ALL = torch.arange(ROWS)


@pytest.fixture
def layers(embedded_store):
    plain = nn.Embedding(ROWS, DIM)
    return convert(copy.deepcopy(plain), embedded_store), plain


def step(model, optimizer):
    optimizer.zero_grad()
    model(ALL).square().sum().backward()
    optimizer.step()


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("take", [lambda w: w, lambda w: w.data, lambda w: w.detach()[1:3]])
@pytest.mark.parametrize(
    "construct",
    [
        torch.tensor,
        torch.autograd.Variable,
        lambda w: torch.Tensor(w.detach()),
        lambda w: torch.as_tensor(w.detach(), dtype=torch.float64),
        lambda w: torch.asarray(w.detach(), copy=True),
    ],
)
def test_a_constructor_gets_the_rows(layers, take, construct):
    assert_close(*(construct(take(layer.weight)).clone() for layer in layers))


def test_a_parameter_of_the_same_class_is_refused(layers):
    with pytest.raises(embank.InvalidArgumentError, match="before convert"):
        type(layers[0].weight)(torch.ones(ROWS, DIM), requires_grad=True)


def test_a_tie_to_a_module_that_was_not_converted_is_refused(embedded_store):
    model = nn.Sequential(nn.Sequential(nn.Embedding(ROWS, DIM)), nn.Linear(DIM, ROWS))
    model[1].weight = model[0][0].weight
    convert(model[0], embedded_store)
    with pytest.raises(embank.InvalidArgumentError, match="one module that contains them all"):
        step(model, optim.SGD(model.parameters(), lr=0.1))


STATES = [
    (lambda weights: optim.SGD(weights, lr=0.1, momentum=0.9), "momentum_buffer"),
    (lambda weights: optim.Adagrad(weights, lr=0.1), "sum"),
]


@pytest.mark.parametrize(("make", "key"), STATES)
def test_a_matrix_that_is_put_into_the_state_goes_to_the_slot(layers, make, key):
    for layer in layers:
        optimizer = make(layer.parameters())
        step(layer, optimizer)
        optimizer.state[layer.weight][key] = torch.full((ROWS, DIM), 2.0)
        step(layer, optimizer)
        step(layer, optimizer)
    assert_close(*(layer(ALL) for layer in layers))


@pytest.mark.parametrize(("make", "key"), STATES)
def test_an_edit_of_the_state_in_place_is_refused(layers, make, key):
    layer, _ = layers
    optimizer = make(layer.parameters())
    step(layer, optimizer)
    optimizer.state[layer.weight][key].zero_()
    with pytest.raises(embank.InvalidArgumentError, match="a new optimizer"):
        step(layer, optimizer)
    step(layer, make(layer.parameters()))


def test_a_state_that_is_all_zeroed_starts_afresh(layers):
    for layer in layers:
        optimizer = optim.Adam(layer.parameters(), lr=0.1)
        step(layer, optimizer)
        for value in optimizer.state[layer.weight].values():
            value.zero_()
        step(layer, optimizer)
        step(layer, optimizer)
    assert_close(*(layer(ALL) for layer in layers))


@pytest.mark.parametrize("make", [make for make, _ in STATES])
def test_a_state_that_is_loaded_in_place_goes_on(layers, make):
    for layer in layers:
        optimizer = make(layer.parameters())
        step(layer, optimizer)
        for value in optimizer.state[layer.weight].values():
            value.copy_(value.clone())
        step(layer, optimizer)
        step(layer, optimizer)
    assert_close(*(layer(ALL) for layer in layers))


def test_a_table_with_no_vocabulary_lists_as_empty(embedded_store):
    (handle,) = embank.torch.Embedding(embedded_store, "items", DIM).parameters()
    assert handle.tolist() == []
    assert handle.detach().numpy().shape == (0, DIM)

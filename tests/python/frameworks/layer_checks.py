"""Small inputs for one of embank's torch layers, and a check of it against a torch function."""

import copy

import torch
from torch.testing import assert_close

import embank
from embank.torch import Optimizer

ROWS, DIM = 12, 4
ALL = torch.arange(ROWS)
IDS = torch.tensor([3, 1, 3, 0, 7, 7, 2, 0])
STARTS = torch.tensor([0, 3, 3, 4, 8])  # Two bags are empty, and one holds only the id 0.


def build(kind, store, name="t", **options):
    return kind(store, name, DIM, optimizer=embank.SGD(lr=0.5), **options)


def rows_of(layer):
    return torch.from_numpy(layer.table.pull(ALL))


def assert_trains_like(layer, reference, *inputs):
    """`reference(weight, *inputs)` gives the same output, update and gradients of the inputs."""
    weight = rows_of(layer).requires_grad_()
    twins = copy.deepcopy(inputs)
    optimizer = Optimizer(layer)
    got, expected = layer(*inputs), reference(weight, *twins)
    assert_close(got, expected)
    gradient = torch.randn(got.shape)
    got.backward(gradient)
    expected.backward(gradient)
    optimizer.step()
    assert_close(rows_of(layer), weight - 0.5 * weight.grad)
    for given, twin in zip(inputs, twins, strict=True):
        if given is not None and given.requires_grad:
            assert_close(given.grad, twin.grad)

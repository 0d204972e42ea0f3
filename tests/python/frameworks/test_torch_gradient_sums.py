"""A backward pass sums gradients by id. Neither that nor a look at them changes what is pushed."""

import numpy as np
import pytest
import torch

import embank
from embank.torch import Embedding, EmbeddingBag, EmbeddingCollection, Feature, Optimizer

FEATURES = {"one": "t", "mean": Feature("t", mode="mean"), "sqrtn": Feature("t", mode="sqrtn")}


def trained(looks, admit_after):
    """Id 0 occurs often enough to be summed in several runs, and most others once or twice."""
    random = torch.Generator().manual_seed(0)
    with embank.open() as store:
        layer = EmbeddingCollection(store, {"t": 5}, FEATURES, admit_after=admit_after)
        optimizer = torch.optim.Adagrad(layer.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            ids = torch.randint(-200, 200, (3, 50, 4), generator=random).clamp(min=0)
            weights = torch.rand(50, 4, generator=random)
            inputs = {"one": ids[0], "mean": ids[1], "sqrtn": (ids[2], None, weights)}
            sum(rows.sin().sum() for rows in layer(inputs).values()).backward()
            if looks:
                assert torch.nn.utils.clip_grad_norm_(layer.parameters(), 1e9) > 0
            optimizer.step()
        return store.table("t").pull(range(200)), store.table("t").contains(range(200))


@pytest.mark.parametrize("admit_after", [1, 4])
def test_a_norm_changes_no_bit_and_no_admission(admit_after):
    rows, stored = trained(False, admit_after)
    assert 0 < stored.sum() < 200
    np.testing.assert_equal(trained(True, admit_after), (rows, stored))


VIEWS = {
    "whole": lambda wide, dim: wide[:, :dim].clone(),
    "columns": lambda wide, dim: wide[:, 3 : 3 + dim],
    "one row": lambda wide, dim: wide[:1, :dim].expand(len(wide), dim),
    "every other column": lambda wide, dim: wide[:, : 2 * dim : 2],
    "negated": lambda wide, dim: wide[:, :dim]._neg_view(),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kind", ["rows", "padded", "bags"])
def test_a_lookup_gets_the_bits_of_a_push(kind, view):
    """It is large enough for threads to divide it, and admission counts its repeats."""
    count, dim, random = 6000, 48, torch.Generator().manual_seed(0)
    ids = torch.randint(-1000, 3000, (count, 2), generator=random).clamp(min=0)
    gradient = VIEWS[view](torch.randn(count, 2 * dim + 5, generator=random), dim)
    values = gradient.resolve_neg().contiguous().clone()
    options = {"optimizer": embank.SGD(lr=1), "initializer": embank.Zeros(), "admit_after": 2}
    with embank.open(shards=3) as store:
        plain = store.create_table("plain", dim, **options)
        if kind == "bags":
            layer = EmbeddingBag(store, "t", dim, **options)
            plain.push(embank.Bags(ids.view(-1), range(0, 2 * count + 1, 2), None, "mean"), values)
        else:
            ids, padding = ids[:, 0], 0 if kind == "padded" else None
            layer = Embedding(store, "t", dim, padding_idx=padding, **options)
            kept = ids != (-1 if padding is None else padding)
            plain.push(ids[kept], values[kept])
        layer(ids).backward(gradient)
        gradient[:1].zero_()  # It is the caller's again.
        Optimizer(layer).step()
        assert 0 < len(layer.table) == len(plain) < len(ids.unique())
        np.testing.assert_equal(layer.table.pull(range(3000)), plain.pull(range(3000)))


def test_the_order_of_a_gradients_rows_does_not_depend_on_the_shards():
    ids = torch.tensor([9, 4, 9, 7, 1, 4, 30, 12])
    with embank.open(shards=3) as store:
        layer = Embedding(store, "t", 1)
        layer(ids).backward(ids.float().unsqueeze(1))
        assert layer.rows.grad.flatten().tolist() == [18, 8, 7, 1, 30, 12]

"""Looking at a table's gradient sums it by id, which must change nothing that the push does."""

import numpy as np
import pytest
import torch

import embank
from embank.torch import EmbeddingCollection, Feature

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

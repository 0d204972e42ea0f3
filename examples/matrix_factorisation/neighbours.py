"""The items whose learned factors point the same way as a given item's."""

import numpy as np
import torch

from matrix_factorisation.model import MatrixFactorisation
from matrix_factorisation.ratings import Ratings

# An item with few ratings has barely left its random start, and would be near by chance.
CANDIDATES = 500


def most_rated(ratings: Ratings) -> list[int]:
    """The items worth comparing, the most rated first."""
    counts = np.bincount(ratings.items)
    return [int(item) for item in np.argsort(-counts, kind="stable")[:CANDIDATES]]


def nearest(
    model: MatrixFactorisation, item: int, candidates: list[int], count: int = 10
) -> list[tuple[int, float]]:
    """(item, cosine similarity) pairs, the nearest first."""
    others = [other for other in candidates if other != item]
    with torch.no_grad():
        factors = model.item_factors(torch.tensor([item, *others]))
    similarities = torch.cosine_similarity(factors[:1], factors[1:]).tolist()
    return sorted(zip(others, similarities, strict=True), key=lambda pair: -pair[1])[:count]

"""The items whose learned factors point the same way as a given item's."""

import numpy as np
import torch

from matrix_factorisation.model import MatrixFactorisation
from matrix_factorisation.ratings import Ratings

# An item with few ratings has barely left its random start, and would be near by chance.
CANDIDATES = 500


def list_neighbours(model: MatrixFactorisation, ratings: Ratings, favourite: str | None) -> str:
    """The ten items nearest to the title `favourite`, or else to the most rated item."""
    items = np.argsort(-np.bincount(ratings.items), kind="stable")[:CANDIDATES]
    names = [ratings.name_of(item) for item in items.tolist()]
    chosen = names.index(favourite) if favourite in names else 0
    with torch.no_grad():
        factors = model.items(torch.from_numpy(items))[:, 1:]  # Column 0 is the bias.
    cosines = torch.cosine_similarity(factors[chosen : chosen + 1], factors).tolist()
    nearest = sorted((n for n in range(len(items)) if n != chosen), key=lambda n: -cosines[n])
    title = f"Nearest to {names[chosen]}, by cosine, among the {len(items)} most rated:"
    return "\n".join([title, *(f"  {cosines[n]:5.2f}  {names[n]}" for n in nearest[:10])])

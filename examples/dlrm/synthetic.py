"""Made-up clicks in Criteo's format, for a run without a download."""

from pathlib import Path

import numpy as np

from dlrm.criteo import CATEGORIES, NUMBERS


def write_clicks(path: Path, count: int = 10_000) -> Path:
    """A few values are hot, a tenth of the fields are empty, and three fields decide the click."""
    random = np.random.default_rng(0)
    numbers = random.geometric(0.1, (count, NUMBERS)) - 2
    values = random.zipf(1.5, (count, CATEGORIES)) % 10_000
    logits = 3 * (values[:, 0] % 2 == values[:, 1] % 2) - 0.2 * numbers[:, 0] - 1
    labels = random.logistic(size=count) < logits
    categories = np.char.mod("%08x", values * 2_654_435_761 % 2**32)
    fields = np.hstack([numbers.astype(str), categories])
    fields[random.random(fields.shape) < 0.1] = ""
    with path.open("w") as file:
        for label, row in zip(labels, fields.tolist(), strict=True):
            print(int(label), *row, sep="\t", file=file)
    return path

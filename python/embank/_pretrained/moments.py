"""Tells whether two matrices could be draws of one initializer, as those of a restart are."""

import math

import numpy as np

from embank._arrays import Floats

STANDARD_NORMAL = [math.inf, 0.0, 1.0, 1.0, 2.0]

# Chance alone puts two draws this many standard errors apart less than once in a million times.
_STANDARD_ERRORS = 8
_LEAST_CORRELATION = 0.5
_FEWEST_NUMBERS = 16  # With fewer, the standard error itself is a guess.


def moments_of(sample: Floats) -> list[float]:
    """The count, then the mean and the variance of the numbers, and those of their squares."""
    # Zeros are left out, since a padding row is no draw.
    values = sample[np.isfinite(sample) & (sample != 0)].astype(np.float64)
    if not values.size:
        return [sample.size, 0.0, 0.0, 0.0, 0.0]
    squares = values * values
    return [values.size, *map(float, (values.mean(), values.var(), squares.mean(), squares.var()))]


def are_alike(one: list[float], other: list[float]) -> bool:
    is_constant = any(count > 1 and not variance for count, _, variance, *_ in (one, other))
    if min(one[0], other[0]) < _FEWEST_NUMBERS and not is_constant:
        return True
    if is_constant:
        return one[1:3] == other[1:3]
    return all(
        abs(one[i] - other[i])
        <= _STANDARD_ERRORS * math.sqrt(one[i + 1] / one[0] + other[i + 1] / other[0])
        for i in (1, 3)
    )


def are_related(one: Floats, other: Floats) -> bool:
    """Whether two matrices are correlated, as two stages of one training are and two draws not."""
    first, second = (each - each.mean(axis=0, dtype=np.float64) for each in (one, other))
    least = max(_LEAST_CORRELATION, _STANDARD_ERRORS / math.sqrt(first.size))
    return bool(np.vdot(first, second) > least * np.linalg.norm(first) * np.linalg.norm(second))

"""Eight numbers that stand for many row gradients while Keras and the user work on them.

A signature has the norm of the gradients, so that clipping by norm treats it as it would them. It
also holds their largest and least values, and samples at several magnitudes. From what has become
of those, `read_edit` tells what would have become of the gradients.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from embank._arrays import Floats, Ids

SIGNATURE_SIZE = 8
# Too small to count in a norm or to be clipped, so that it shows the factor of any scaling.
_UNIT = 2.0**-60
_SAMPLES = (-1 / 2, 1 / 32, -1 / 512)
_SAMPLE_SQUARES = sum(each * each for each in _SAMPLES)

Edit: TypeAlias = float | Callable[[Floats], Floats]  # A factor, or a function of each value.


class Summary(NamedTuple):
    """Of the gradients of some lookups. The `tag`, from 1 to 2, tells it from earlier ones."""

    tag: float
    lookups: int = 0
    squares: float = 0.0
    high: float = 0.0
    low: float = 0.0
    unit: float = 0.0

    def emptied(self) -> "Summary":
        return self._replace(squares=0.0, high=0.0, low=0.0)

    def including(self, pairs: list[tuple[Ids, Floats]]) -> "Summary":
        """With one more lookup. `squares` is not finite after an overflow."""
        squares, high, low = self.squares, self.high, self.low
        for _, each in pairs:
            if each.size:
                own = float(np.vdot(each, each))
                squares += own if own < math.inf else float(np.square(each, dtype=float).sum())
                high = max(high, each.item(each.argmax()))
                low = min(low, each.item(each.argmin()))
        # The unit grows with a loss scale, since it would underflow when that is taken out again.
        unit = self.unit or math.ldexp(_UNIT, max(math.frexp(max(high, -low))[1], 0))
        return Summary(self.tag, self.lookups + 1, squares, high, low, unit)

    def signature(self) -> Floats:
        spare = max(self.squares - self.high**2 - self.low**2, 0.0)
        top = min(max(self.high, -self.low), math.sqrt(spare))
        rest = math.sqrt(spare - top * top * _SAMPLE_SQUARES)
        units = self.lookups * self.unit, -self.tag * self.unit
        samples = top * _SAMPLES[0], top * _SAMPLES[1], top * _SAMPLES[2]
        return np.array((*units, self.high, self.low, rest, *samples), np.float32)


def read_edit(summary: Summary, sent: Floats, received: Floats) -> Edit | None:
    """What has turned the signature `sent` into `received`, or None if that cannot be told."""
    factor = float(received[0]) / float(sent[0])
    before, after = sent.tolist(), received.tolist()
    # The signature of several lookups arrives as a sum, with rounding errors.
    noise = 0.0 if summary.lookups == 1 else 1e-5 * math.sqrt(summary.squares) * abs(factor)

    def is_result(expected: list[float]) -> bool:
        return all(
            math.isclose(wanted, found, rel_tol=1e-4, abs_tol=1e-36 + (noise if slot > 1 else 0))
            for slot, (wanted, found) in enumerate(zip(expected, after, strict=True))
        )

    if is_result([factor * each for each in before]):
        return factor
    low, high = min(after), max(after)
    # A clipped signature has lost the norm, so a factor that was derived from it would be wrong.
    if math.isclose(factor, 1, rel_tol=1e-6) and is_result(np.clip(sent, low, high).tolist()):
        return lambda values: np.clip(values, low, high)
    if abs(after[0]) == 1 and np.array_equal(received, after[0] * np.sign(sent)):
        return lambda values: np.float32(after[0]) * np.sign(values)
    return None

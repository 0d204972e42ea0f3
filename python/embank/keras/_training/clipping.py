"""An optimizer's `clipnorm`, `global_clipnorm` and `clipvalue`, for a step with anchors.

Keras clips an embedding's gradient as TensorFlow gives it, with a slice for each lookup of an id.
It is summed by id only if the optimizer accumulates it, if it is the sum of several passes, or if
it comes out of a loop in a graph.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from embank._arrays import Floats
from embank.keras._host import Tensor, on_host
from embank.keras._training.gradients import GradientBuffer, Gradients, Pairs, sum_by_id


def clips(optimizer: Any) -> bool:
    return bool(optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue)


def clip_step(
    optimizer: Any,
    gradients: Sequence[Tensor],
    buffers: Sequence[GradientBuffer | None],
    clip: Callable[[Any, list[Tensor]], list[Tensor]],
) -> list[Tensor]:
    """`buffers` has None for a dense weight, and `clip` is Keras's own method.

    Clipping rows by value is left to `clip_rows`.
    """
    anchors = {number: buffer for number, buffer in enumerate(buffers) if buffer is not None}
    if optimizer.clipvalue:
        clipped = clip(optimizer, list(gradients))
        return [gradients[n] if n in anchors else each for n, each in enumerate(clipped)]
    ratios = {
        number: _norm_ratio(optimizer, buffer, gradients[number])
        for number, buffer in anchors.items()
        if optimizer.gradient_accumulation_steps or _may_be_dense(buffer, gradients[number])
    }
    scaled = [each * ratios[n] if n in ratios else each for n, each in enumerate(gradients)]
    clipped = clip(optimizer, scaled)
    return [each / ratios[n] if n in ratios else each for n, each in enumerate(clipped)]


def clip_rows(optimizer: Any, gradients: Gradients) -> Pairs:
    limit = optimizer.clipvalue
    if not limit or limit < 0:
        return gradients.pairs
    pairs = [sum_by_id(gradients.pairs)] if _is_summed(optimizer, gradients) else gradients.pairs
    return [(ids, np.clip(rows, -limit, limit)) for ids, rows in pairs]


def _may_be_dense(buffer: GradientBuffer, gradient: Tensor) -> bool:
    """It spares the usual graph a call of Python: there, a lookup's gradient comes as it is."""
    is_direct = tf.is_symbolic_tensor(gradient) and gradient.op.type in ("Reshape", "Unpack")
    return buffer.is_in_loop or not is_direct


def _is_summed(optimizer: Any, gradients: Gradients) -> bool:
    return bool(gradients.pairs and (optimizer.gradient_accumulation_steps or gradients.is_dense))


def _norm_ratio(optimizer: Any, buffer: GradientBuffer, gradient: Tensor) -> Tensor:
    """The norm of the row gradients as Keras would see them, over that of the anchor's gradient."""

    def ratio(values: Floats) -> list[np.float32]:
        gradients = buffer.peek(values)
        if not _is_summed(optimizer, gradients):
            return [np.float32(1.0)]
        summed = float(np.linalg.norm(sum_by_id(gradients.pairs)[1]))
        return [np.float32(summed / math.hypot(*values.tolist()) if summed else 1.0)]

    return tf.reshape(on_host(ratio, [gradient], [tf.float32])[0], [])

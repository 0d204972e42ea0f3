"""Makes the step of every Keras optimizer push the row gradients that it is handed."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import embank
from embank._arrays import Floats, Owner
from embank._known_tables import KnownTables, push_at_current_rates
from embank.keras._config import FOLLOW_OPTIMIZER
from embank.keras._gradients import GradientBuffer, Pairs
from embank.keras._host import Tensor, on_host

_BUFFER = "_embank_buffer"


def mark_anchor(variable: Any, buffer: GradientBuffer) -> None:
    if isinstance(variable, tf.Variable):  # It is a plain tensor while Keras infers shapes.
        setattr(variable, _BUFFER, buffer)


def extend_optimizers() -> None:
    """Wraps the one method that sees all of a step's gradients at once, and in their final form.

    Keras calls it after unscaling, accumulating and clipping, and not at all after an overflow.
    A step without anchors goes through unchanged.
    """
    update = getattr(keras.optimizers.Optimizer, "_backend_update_step", None)
    if update is None or keras.backend.backend() != "tensorflow":
        raise ImportError(
            "embank.keras needs Keras 3 with KERAS_BACKEND=tensorflow, and cannot drive the "
            f"optimizers of Keras {keras.__version__} on {keras.backend.backend()}"
        )

    @functools.wraps(update)
    def update_with_rows(
        optimizer: Any,
        grads: Sequence[Tensor],
        trainable_variables: Sequence[Any],
        learning_rate: Any,
    ) -> Any:
        anchors, dense_grads, dense_variables = [], [], []
        for gradient, variable in zip(grads, trainable_variables, strict=True):
            value = variable.value if isinstance(variable, keras.Variable) else variable
            if (buffer := getattr(value, _BUFFER, None)) is not None:
                anchors.append((buffer, gradient))
            else:
                dense_grads.append(gradient)
                dense_variables.append(variable)
        if not anchors:
            return update(optimizer, grads, trainable_variables, learning_rate)
        with tf.control_dependencies(_empty_accumulators(optimizer)):
            pushed = _push(anchors, optimizer, learning_rate)
        # If the push is refused, the dense weights take no step either.
        with tf.control_dependencies(pushed):
            return update(optimizer, dense_grads, dense_variables, learning_rate)

    keras.optimizers.Optimizer._backend_update_step = update_with_rows


def _empty_accumulators(optimizer: Any) -> list[Tensor]:
    """Keras empties them only after a step, so a refused push would spoil every later one."""
    if not optimizer.gradient_accumulation_steps:
        return []
    sums = [each.value for each in optimizer._accumulated_gradients if each is not None]
    return [each.assign(tf.zeros(each.shape, each.dtype), read_value=False) for each in sums]


def _push(
    anchors: list[tuple[GradientBuffer, Tensor]], optimizer: Any, dense_rate: Tensor
) -> list[Tensor]:
    buffers = [buffer for buffer, _ in anchors]
    _check_step(buffers, optimizer)
    store = buffers[0].table.store
    rated = [buffer for buffer in buffers if buffer.learning_rate is not None]
    rates = [_rate(buffer.learning_rate, optimizer, dense_rate) for buffer in rated]

    def push(gradients: Floats, rates: Floats) -> list[np.int64]:
        updates: dict[str, Pairs] = {}
        bases: dict[str, int] = {}
        for buffer, gradient in zip(buffers, gradients, strict=True):
            pairs, versions = buffer.take(gradient)
            if pairs:
                name = buffer.table.name
                updates.setdefault(name, []).extend(pairs)
                bases[name] = min(*versions, bases.get(name, versions[0]))

        def lr(known: KnownTables) -> dict[str, float]:
            chosen: dict[str, float] = {}
            for buffer, rate in zip(rated, rates.tolist(), strict=True):
                name = buffer.table.name
                holds = name in updates and known[name].takes_rate_for(buffer.optimizer)
                if holds and chosen.setdefault(name, rate) != rate:
                    cause = f"its layers ask for the rates {chosen[name]:g} and {rate:g}"
                    raise Owner(name).error(cause)
            return chosen

        return [np.int64(push_at_current_rates(store, updates, bases, lr))]

    gradients = tf.stack([gradient for _, gradient in anchors])
    return on_host(push, [gradients, tf.convert_to_tensor(rates, tf.float32)], [tf.int64])


def _rate(wanted: Any, optimizer: Any, dense_rate: Tensor) -> Tensor:
    if wanted is optimizer or wanted == FOLLOW_OPTIMIZER:
        rate = dense_rate
    elif isinstance(wanted, keras.optimizers.Optimizer):
        rate = wanted.learning_rate
    else:
        rate = wanted(optimizer.iterations) if callable(wanted) else wanted
    return tf.cast(tf.convert_to_tensor(rate), tf.float32)


def _check_step(buffers: list[GradientBuffer], optimizer: Any) -> None:
    first = buffers[0].table
    for buffer in buffers:
        if buffer.table.store is not first.store:
            raise embank.InvalidArgumentError(
                f"tables {first.name!r} and {buffer.table.name!r} use different stores or "
                "connections, but a step is one push: apply their gradients with two optimizers"
            )
    if optimizer.clipvalue:
        raise Owner(first.name).error(
            "clipvalue cannot reach rows: use clipnorm or global_clipnorm"
        )
    if tf.distribute.get_strategy().num_replicas_in_sync > 1:
        raise Owner(first.name).error(
            "it cannot be trained by several replicas of a tf.distribute strategy"
        )

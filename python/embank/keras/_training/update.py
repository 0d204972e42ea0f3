"""Makes the step of every Keras optimizer push the row gradients that it is handed."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import embank
from embank._arrays import Floats, Owner
from embank._known_tables import (
    Hyperparameters,
    KnownTables,
    Rate,
    known_tables,
    push_at_current_rates,
)
from embank._provenance import write_paddings
from embank.keras._config import FOLLOW_OPTIMIZER
from embank.keras._host import Tensor, on_host
from embank.keras._training.clipping import clip_rows, clip_step, clips
from embank.keras._training.following import at_optimizers_count, follow, note_step, rule_of
from embank.keras._training.gradients import ANCHOR_SIZE, GradientBuffer, Pairs
from embank.keras._weights.anchor import buffer_of


class _Step(NamedTuple):
    buffer: GradientBuffer
    gradient: Tensor
    anchor: Any


def extend_optimizers() -> None:
    """Wraps the one method that sees all of a step's gradients at once, and in their final form.

    Keras calls it after unscaling and accumulating, and not at all after an overflow. Clipping is
    put off until then. An optimizer without anchors works as before.
    """
    update = getattr(keras.optimizers.Optimizer, "_backend_update_step", None)
    if update is None or keras.backend.backend() != "tensorflow":
        raise ImportError(
            "embank.keras needs Keras 3 with KERAS_BACKEND=tensorflow, and cannot drive the "
            f"optimizers of Keras {keras.__version__} on {keras.backend.backend()}"
        )

    clip = keras.optimizers.Optimizer._clip_gradients

    @functools.wraps(clip)
    def clip_unless_anchors(optimizer: Any, grads: Sequence[Tensor]) -> Any:
        return grads if _clips_later(optimizer) else clip(optimizer, grads)

    @functools.wraps(update)
    def update_with_rows(
        optimizer: Any,
        grads: Sequence[Tensor],
        trainable_variables: Sequence[Any],
        learning_rate: Any,
    ) -> Any:
        buffers = list(map(buffer_of, trainable_variables))
        with tf.control_dependencies(_empty_accumulators(optimizer) if any(buffers) else []):
            if _clips_later(optimizer):
                grads = clip_step(optimizer, grads, buffers, clip)
            if not any(buffers):
                return update(optimizer, grads, trainable_variables, learning_rate)
            steps = list(zip(buffers, grads, trainable_variables, strict=True))
            pushed = _push([_Step(b, g, v) for b, g, v in steps if b], optimizer, learning_rate)
        dense_grads = [gradient for buffer, gradient, _ in steps if buffer is None]
        dense_variables = [variable for buffer, _, variable in steps if buffer is None]
        # If the push is refused, the dense weights take no step either.
        with tf.control_dependencies(pushed):
            _order_later_pulls([variable for buffer, _, variable in steps if buffer])
            return update(optimizer, dense_grads, dense_variables, learning_rate)

    apply = keras.optimizers.Optimizer._backend_apply_gradients

    @functools.wraps(apply)
    def apply_and_note(optimizer: Any, grads: Sequence[Tensor], variables: Sequence[Any]) -> Any:
        if any(map(buffer_of, optimizer._trainable_variables)):
            note_step(optimizer)
        if steps := optimizer.gradient_accumulation_steps:
            for buffer in filter(None, map(buffer_of, variables)):
                buffer.accumulation = steps
        return apply(optimizer, grads, variables)

    keras.optimizers.Optimizer._backend_apply_gradients = apply_and_note
    keras.optimizers.Optimizer._clip_gradients = clip_unless_anchors
    keras.optimizers.Optimizer._backend_update_step = update_with_rows


def _order_later_pulls(anchors: Sequence[Any]) -> None:
    """A graph orders its functions, loops and branches only by the variables that they use.

    Every pull reads its anchors, so a write to those makes it wait for this push.
    """
    for anchor in () if tf.executing_eagerly() else anchors:
        variable = anchor.value if isinstance(anchor, keras.Variable) else anchor
        tf.raw_ops.AssignAddVariableOp(resource=variable.handle, value=tf.zeros(ANCHOR_SIZE))


def _clips_later(optimizer: Any) -> bool:
    """Only the update knows which of the gradients are those of anchors."""
    return clips(optimizer) and any(map(buffer_of, optimizer._trainable_variables))


def _empty_accumulators(optimizer: Any) -> list[Tensor]:
    """Keras empties them only after a step, so a refused push would spoil every later one."""
    if not optimizer.gradient_accumulation_steps:
        return []
    sums = [each.value for each in optimizer._accumulated_gradients if each is not None]
    return [each.assign(tf.zeros(each.shape, each.dtype), read_value=False) for each in sums]


def _push(steps: list[_Step], optimizer: Any, dense_rate: Tensor) -> list[Tensor]:
    buffers = [step.buffer for step in steps]
    _check_step(buffers)
    store = buffers[0].table.store
    tables = {buffer.table.name: buffer.table for buffer in buffers}
    anchors = {step.buffer.table.name: step.anchor for step in steps}
    rated = [buffer for buffer in buffers if buffer.learning_rate is not None]
    wanted = [FOLLOW_OPTIMIZER, *(buffer.learning_rate for buffer in rated)]
    numbers = [_rate(each, optimizer, dense_rate) for each in wanted]
    numbers.append(tf.cast(optimizer.iterations, tf.float32))

    @functools.cache
    def rule(name: str) -> tuple[embank.Optimizer, Hyperparameters]:
        found = rule_of(optimizer, anchors[name], name)
        return found, Hyperparameters.of(found)

    for buffer in buffers:
        if buffer.steps == 0:
            write_paddings(store, buffer.table.name)
    for name in anchors:
        if known_tables(store)[name].follows_trainer:
            rule(name)  # While a graph is traced, a refusal is still raised as itself.

    def push(gradients: Floats, numbers: Floats) -> list[np.int64]:
        followed_rate, *rates, iterations = numbers.tolist()
        updates: dict[str, Pairs] = {}
        bases: dict[str, int] = {}
        for buffer, gradient in zip(buffers, gradients, strict=True):
            if (taken := buffer.take(gradient)).pairs:
                buffer.copy.check_no_objection()
                name = buffer.table.name
                updates.setdefault(name, []).extend(clip_rows(optimizer, taken))
                if taken.version is not None:
                    bases[name] = min(taken.version, bases.get(name, taken.version))

        def lr(known: KnownTables) -> dict[str, float | Rate]:
            chosen: dict[str, float] = {}
            for buffer, rate in zip(rated, rates, strict=True):
                name = buffer.table.name
                holds = name in updates and buffer.keeps_rate(known[name])
                if holds and chosen.setdefault(name, rate) != rate:
                    cause = f"its layers ask for the rates {chosen[name]:g} and {rate:g}"
                    raise Owner(name).error(cause)
            followed: dict[str, Rate] = {}
            for name in updates:
                if known[name].follows_trainer:
                    rate, (adopted, hyperparameters) = chosen.get(name, followed_rate), rule(name)
                    follow(store, name, optimizer, adopted, rate, iterations == 0)
                    followed[name] = Rate(rate, hyperparameters)
                    if isinstance(adopted, embank.Adam):
                        count = int(iterations)
                        followed[name] = at_optimizers_count(tables[name], followed[name], count)
            return {**chosen, **followed}

        version = push_at_current_rates(store, updates, bases, lr)
        for buffer in buffers:
            if buffer.table.name in updates:
                buffer.copy.note_change()
        return [np.int64(version)]

    gradients = tf.stack([tf.convert_to_tensor(step.gradient) for step in steps])
    return on_host(push, [gradients, tf.stack(numbers)], [tf.int64])


def _rate(wanted: Any, optimizer: Any, dense_rate: Tensor) -> Tensor:
    if wanted is optimizer or wanted == FOLLOW_OPTIMIZER:
        rate = dense_rate
    elif isinstance(wanted, keras.optimizers.Optimizer):
        rate = wanted.learning_rate
    else:
        rate = wanted(optimizer.iterations) if callable(wanted) else wanted
    return tf.cast(tf.convert_to_tensor(rate), tf.float32)


def _check_step(buffers: list[GradientBuffer]) -> None:
    first = buffers[0].table
    for buffer in buffers:
        if buffer.table.store is not first.store:
            raise embank.InvalidArgumentError(
                f"tables {first.name!r} and {buffer.table.name!r} use different stores or "
                "connections, but a step is one push: apply their gradients with two optimizers"
            )
    if tf.distribute.get_strategy().num_replicas_in_sync > 1:
        raise Owner(first.name).error(
            "it cannot be trained by several replicas of a tf.distribute strategy"
        )

"""Lets Keras's optimizers and initializers stand for embank's."""

from typing import Any

import keras
import numpy as np

import embank


def as_optimizer(given: Any) -> tuple[Any, Any]:
    """The optimizer of embank that updates rows as a Keras one does, and the source of its rate.

    Other values pass through, with None for the source: the table's own rate holds.
    """
    if isinstance(given, keras.optimizers.LossScaleOptimizer):
        given = given.inner_optimizer
    if not isinstance(given, keras.optimizers.Optimizer):
        return given, None
    if isinstance(given._learning_rate, keras.optimizers.schedules.LearningRateSchedule):
        # A schedule may start at 0, and each push names its own rate anyway.
        return counterpart(given, None), given._learning_rate
    rate = np.float32(keras.ops.convert_to_numpy(given.learning_rate))
    return counterpart(given, float(str(rate))), given


def counterpart(given: Any, lr: Any, decays: bool = True) -> embank.Optimizer:
    """`decays` is false for a weight that is excluded from weight decay."""
    kind, optimizers = type(given), keras.optimizers
    decay = (given.weight_decay or 0.0) if decays else 0.0
    shared = {"lr": lr, "weight_decay": decay, "flavor": "tensorflow"}
    if kind is optimizers.SGD:
        return embank.SGD(momentum=given.momentum, nesterov=given.nesterov, **shared)
    if kind is optimizers.Adagrad:
        start = given.initial_accumulator_value
        return embank.Adagrad(initial_accumulator=start, eps=given.epsilon, **shared)
    if kind in (optimizers.Adam, optimizers.AdamW):
        betas = (given.beta_1, given.beta_2)
        return embank.Adam(betas=betas, eps=given.epsilon, amsgrad=given.amsgrad, **shared)
    if kind is optimizers.Ftrl and not decay:
        return embank.Ftrl(
            lr=lr,
            lr_power=given.learning_rate_power,
            initial_accumulator=given.initial_accumulator_value,
            l1=given.l1_regularization_strength,
            l2=given.l2_regularization_strength,
            l2_shrinkage=given.l2_shrinkage_regularization_strength,
            beta=given.beta,
        )
    raise embank.InvalidArgumentError(
        f"a table cannot be trained by this {kind.__name__}: use SGD, Adagrad, Adam, AdamW, or "
        "Ftrl without weight decay"
    )


def as_initializer(given: Any) -> Any:
    if not isinstance(given, keras.Initializer):
        return given
    kind, initializers = type(given), keras.initializers
    if kind is initializers.RandomUniform:
        return embank.Uniform(given.minval, given.maxval)
    if kind is initializers.RandomNormal:
        return embank.Normal(given.mean, given.stddev)
    if kind is initializers.TruncatedNormal:
        return embank.TruncatedNormal(given.mean, given.stddev)
    if kind is initializers.Constant and np.ndim(given.value) == 0:
        return embank.Constant(given.value)
    if kind in (initializers.Zeros, initializers.Ones):
        return kind.__name__.lower()
    raise embank.InvalidArgumentError(
        f"a table cannot start from {kind.__name__}, since its rows are drawn one by one: use "
        "RandomUniform, RandomNormal, TruncatedNormal, Zeros, Ones or a Constant of one "
        "number. To start from a matrix, give the layer weights=[matrix]"
    )

"""Row gradients reach the table as Keras's own would, whatever lies between, or are refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import embank
from checks import assert_close
from embank.keras import Embedding, EmbeddingCollection, FeatureConfig, TableConfig
from embank.keras._training import gradients as _gradients
from keras_twins import (
    ALL,
    DIM,
    NESTINGS,
    ROWS,
    assert_same_weights,
    batch,
    gradients_of,
    nested_in,
    on_top,
    plain,
    train,
    twins,
)

long = pytest.mark.long


@pytest.fixture
def store(embedded_store):
    return embedded_store


@pytest.fixture
def models(store):
    return twins(lambda: on_top(plain()), store)


def assert_alike(models, run):
    before = models[0].get_weights()[0]
    for model in models:
        run(model)
    assert_same_weights(*models)
    assert np.abs(models[0].get_weights()[0] - before).max() > 1e-3


@pytest.mark.parametrize(
    ("nesting", "traced"),
    [
        pytest.param(
            name, traced, marks=[] if (name, traced) == ("time_distributed", "step") else long
        )
        for name in NESTINGS
        for traced in ("step", "forward", "nothing")
    ],
)
def test_no_nesting_loses_a_gradient(store, nesting, traced):
    def run(model):
        optimizer, spec = optimizers.SGD(0.5), tf.TensorSpec((None, None), tf.int64)
        optimizer.build(model.trainable_variables)
        forward = tf.function(model, input_signature=[spec]) if traced == "forward" else model

        def step(ids, targets):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(forward(ids) - targets))
            optimizer.apply(tape.gradient(loss, model.trainable_variables))

        if traced == "step":
            step = tf.function(step, input_signature=[spec, tf.TensorSpec((None, 1))])
        # The last is a loop of more lookups than an anchor has places for. Keras's TimeDistributed
        # takes the size of the batch for the length of an axis that varies, so the two are equal.
        for size in 1, 5, 70 if traced == "step" else 2:
            step(*batch(size, (size, size)))

    assert_alike(twins(lambda: nested_in(nesting), store), run)
    assert store.table(store.tables()[0]).steps == 3


@pytest.mark.parametrize("accumulation", [None, 2])
@pytest.mark.parametrize("option", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_an_optimizer_clips_repeated_ids_as_keras_does(models, option, accumulation):
    def run(model):
        optimizer = optimizers.SGD(1.0, gradient_accumulation_steps=accumulation, **{option: 0.05})
        for seed in range(2):
            train(model, optimizer, *batch(seed, (16, 2)))

    assert_alike(models, run)


@pytest.mark.parametrize("option", ["clipnorm", "clipvalue"])
@pytest.mark.parametrize(
    "nesting", ["tied", *(pytest.param(name, marks=long) for name in ("cell", "vectorized_map"))]
)
def test_so_it_does_where_tensorflow_may_have_summed_them(store, nesting, option):
    def run(model):
        optimizer = optimizers.SGD(1.0, **{option: 0.01})
        model.compile(optimizer, "mse", run_eagerly=nesting == "tied", jit_compile=False)
        model.train_on_batch(*batch(0, (8, 4)))

    assert_alike(twins(lambda: nested_in(nesting), store), run)


@pytest.mark.parametrize("option", ["clipnorm", "clipvalue"])
def test_and_where_a_loop_has_added_two_passes(models, option):
    def run(model):
        passes = [map(tf.convert_to_tensor, gradients_of(model, *batch(n, (8, 2)))) for n in (0, 1)]
        total = list(map(tf.add, *passes))
        optimizers.SGD(1.0, **{option: 0.05}).apply(total, model.trainable_variables)

    assert_alike(models, run)


def test_a_function_inside_a_graph_keeps_its_place_among_the_steps(store):
    """TensorFlow orders such a call only by the variables that it uses."""

    def run(model):
        forward, optimizer = tf.function(model), optimizers.SGD(0.5, clipvalue=0.3)
        optimizer.build(model.weights)

        @tf.function
        def two_steps(ids):
            for _ in range(2):
                with tf.GradientTape() as tape:
                    loss = tf.nn.l2_loss(forward(ids)) + tf.nn.l2_loss(forward(ids[::-1]))
                optimizer.apply(tape.gradient(loss, model.weights))

        two_steps(tf.constant([1, 1, 2]))

    assert_alike(twins(plain, store), run)


def test_a_loss_scale_may_grow_as_far_as_float32_lets_it(models):
    def run(model):
        optimizer = optimizers.LossScaleOptimizer(optimizers.SGD(0.5), initial_scale=2.0**100)
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_mean(model(batch(0)[0])))
        optimizer.apply(tape.gradient(loss, model.weights), model.weights)

    assert_alike(models, run)


def test_a_graph_that_was_traced_frozen_trains_after_a_thaw(models):
    def run(model):
        ids, model.trainable = batch(0)[0], False
        forward = tf.function(model)
        forward(ids)
        model.trainable = True
        with tf.GradientTape() as tape:
            loss = forward(ids)
        optimizers.SGD(0.5).apply(tape.gradient(loss, model.weights), model.weights)

    assert_alike(models, run)


def each(function):
    return lambda gradients: [function(tf.convert_to_tensor(g)) for g in gradients]


VALUE_BY_VALUE = {
    "clip": lambda gradients: [tf.clip_by_value(g, -0.2, 0.1) for g in gradients],
    "one side": each(lambda g: tf.maximum(g, -0.1)),
    "sign": each(tf.sign),
}


@pytest.mark.parametrize("edit", VALUE_BY_VALUE)
def test_a_loop_may_clip_by_value_unless_ids_repeat(models, edit):
    optimizer, edit = optimizers.SGD, VALUE_BY_VALUE[edit]
    assert_alike(models, lambda m: train(m, optimizer(0.1), *batch(0, distinct=True), edit))
    with pytest.raises(embank.InvalidArgumentError, match="clipvalue="):
        train(models[1], optimizer(0.1), *batch(0, (16, 2)), edit)
    assert_same_weights(*models)


@pytest.mark.parametrize(
    "edit",
    [
        each(lambda g: tf.tanh(100 * g) / 100),
        each(tf.tanh),
        each(tf.square),
        each(lambda g: g + 1e-3),
        each(lambda g: tf.where(tf.abs(g) < 0.01, 0.0, g)),
        each(lambda g: tf.clip_by_norm(tf.clip_by_value(g, -0.1, 0.1), 0.01)),
    ],
)
def test_any_other_change_of_the_gradients_is_refused(models, edit):
    with pytest.raises(embank.InvalidArgumentError, match="cannot reach the rows"):
        train(models[1], optimizers.SGD(), *batch(0, distinct=True), edit)
    assert_same_weights(*models)


def test_a_loop_may_sum_more_passes_than_there_are_places(store):
    layer = Embedding(store, "t", 1, initializer="zeros")
    total = 0
    for number in range(100):
        with tf.GradientTape() as tape:
            loss = (number % 2 + 1) * layer(tf.constant([number % 2]))
        total += tape.gradient(loss, layer.weights[0])
    optimizers.SGD(1.0).apply([total / 100], layer.weights)
    assert_close(layer.table.pull([0, 1]), [[-0.5], [-1]])


def test_two_passes_over_one_tape_stay_apart_however_many_lookups_they_have(store):
    layer = Embedding(store, "t", 1, initializer="ones")
    with tf.GradientTape(persistent=True) as tape:
        rows = tf.concat([layer(tf.constant([number])) for number in range(20)], 0)
        losses = tf.reduce_sum(rows), 5 * tf.reduce_sum(rows)
    first, second = (tape.gradient(loss, layer.weights[0]) for loss in losses)
    assert_close(tf.norm(second), 5 * np.sqrt(20))
    optimizers.SGD(1.0).apply([3 * first - second], layer.weights)
    assert_close(layer.table.pull(range(20)), np.full((20, 1), 3))


def test_gradients_that_pile_up_are_an_error(models, monkeypatch):
    monkeypatch.setattr(_gradients, "MAX_PASSES", 3)
    ours = models[1]
    for _ in range(3):
        gradients_of(ours, *batch(0))
    with pytest.raises(embank.InvalidArgumentError, match=r"not being trained.*trainable=False"):
        gradients_of(ours, *batch(0))
    assert_alike(models, lambda model: train(model, optimizers.SGD(), *batch(0)))


def test_but_not_those_that_an_optimizer_accumulates(models, monkeypatch):
    def run(model):
        optimizer = optimizers.SGD(gradient_accumulation_steps=4)
        for seed in range(4):
            train(model, optimizer, *batch(seed))

    monkeypatch.setattr(_gradients, "MAX_PASSES", 3)
    assert_alike(models, run)


def test_a_term_that_uses_the_weight_or_its_gradient_is_an_error(models):
    def decayed(gradients):
        return [g + 0.01 * weight for g, weight in zip(gradients, ours.weights, strict=True)]

    ours = models[1]
    with pytest.raises(embank.InvalidArgumentError, match="weight_decay="):
        train(ours, optimizers.SGD(), *batch(0), decayed)
    with tf.GradientTape() as tape:
        norm = tf.linalg.global_norm(gradients_of(ours, *batch(0)))
    with pytest.raises(embank.InvalidArgumentError, match="for the layer's output"):
        tape.gradient(norm, ours.weights)
    assert_same_weights(*models)


def test_xla_is_refused_with_the_way_out(models):
    with pytest.raises(embank.InvalidArgumentError, match="jit_compile=False"):
        tf.function(models[1], jit_compile=True, autograph=False)(batch(0)[0])


def test_an_update_by_hand_is_an_error(models):
    ours = models[1]
    anchor, gradient = ours.weights[0], gradients_of(ours, *batch(0))[0]
    with pytest.raises(embank.InvalidArgumentError, match="by hand"):
        anchor.assign_sub(0.1 * gradient)
    anchor.value.assign_sub(0.1 * gradient)
    with pytest.raises(embank.InvalidArgumentError, match="by hand"):
        ours(batch(0)[0])
    with pytest.raises(embank.InvalidArgumentError, match="by hand"):
        ours.get_weights()


@pytest.mark.parametrize("penalty", [tf.nn.l2_loss, keras.ops.square, lambda weight: weight**2])
def test_a_penalty_on_the_models_weights_is_an_error(models, penalty):
    with tf.GradientTape() as tape:
        loss = sum(tf.reduce_sum(penalty(weight)) for weight in models[1].weights)
    with pytest.raises(embank.InvalidArgumentError, match="cannot be part of a loss"):
        tape.gradient(loss, models[1].weights)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_an_unused_feature_takes_no_step(store, wrap):
    used, unused = (TableConfig(dim=1, initializer="ones") for _ in range(2))
    features = [FeatureConfig(table) for table in (used, used, used, unused)]
    layer, optimizer = EmbeddingCollection(store, features), optimizers.SGD(0.5, weight_decay=1.0)

    def step():
        with tf.GradientTape() as tape:
            rows = layer([tf.constant([number]) for number in range(4)])
            loss = rows[0] + 0 * rows[1]
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    wrap(step)()
    assert [table.steps for table in layer.tables.values()] == [1, 0]
    assert_close(store.table("table_0").pull([0, 1, 2]), [[0], [0.5], [1]])


def test_unnamed_tables_are_shared_only_through_their_config(store):
    first, second = TableConfig(dim=2), TableConfig(dim=2)
    layers = [EmbeddingCollection(store, [FeatureConfig(each)]) for each in (first, second, first)]
    assert [list(layer.tables) for layer in layers] == [["table_0"], ["table_1"], ["table_0"]]
    unmarked = [np.zeros(layers[0].weights[0].shape)]
    layers[0].set_weights(unmarked)
    with pytest.raises(embank.InvalidArgumentError, match="the name that it had"):
        layers[1].set_weights(unmarked)


# Tables that state no optimizer

EVERY_ROW = ALL.reshape(-1, 2), np.linspace(-1, 1, ROWS // 2, dtype="float32")[:, None]
RULES = {
    "nesterov": lambda rate: optimizers.SGD(rate, momentum=0.8, nesterov=True),
    "adagrad": lambda rate: optimizers.Adagrad(rate, initial_accumulator_value=0.3),
    "adam": lambda rate: optimizers.Adam(rate, beta_1=0.7, amsgrad=True),
    "adamw": lambda rate: optimizers.AdamW(rate, weight_decay=0.2),
    "ftrl": lambda rate: optimizers.Ftrl(rate, l2_regularization_strength=0.1),
}


@pytest.mark.parametrize("rule", RULES)
def test_a_table_takes_the_rule_and_the_schedule_and_starts_afresh_with_the_next(models, rule):
    def run(model):
        for rate in optimizers.schedules.ExponentialDecay(0.1, 1, 0.5), 0.05:
            optimizer = RULES[rule](rate)
            for _ in range(2):
                train(model, optimizer, *EVERY_ROW)

    assert_alike(models, run)


def test_adam_counts_the_steps_that_left_the_table_out(models):
    def run(model):
        for _ in range(2):
            optimizer = optimizers.AdamW(0.1, weight_decay=0.2)
            optimizer.build(model.weights)
            for first in 1, 0, 0, 1, 0:
                gradients = gradients_of(model, *EVERY_ROW)
                optimizer.apply(gradients[first:], model.weights[first:])

    assert_alike(models, run)


def test_a_table_can_be_spared_weight_decay(models):
    def run(model):
        optimizer = optimizers.SGD(0.1, weight_decay=0.5)
        optimizer.exclude_from_weight_decay(var_names=["embeddings"])
        train(model, optimizer, *batch(0))

    assert_alike(models, run)


@pytest.mark.parametrize("optimizer", [optimizers.RMSprop, lambda: optimizers.SGD(use_ema=True)])
def test_an_optimizer_that_a_table_cannot_follow_is_refused_before_any_step(store, optimizer):
    model = on_top(Embedding(store, "t", DIM))
    before = model.get_weights()[1]
    model.compile(optimizer(), "mse")
    with pytest.raises(embank.InvalidArgumentError, match=r"'t'.*optimizer="):
        model.train_on_batch(*batch(0))
    assert_close(model.get_weights()[1], before)
    store.table("t").alter(optimizer=embank.Adam())
    train(model, optimizer(), *batch(0))
    assert store.table("t").steps == 1


def test_optimizers_may_take_turns_only_if_they_have_no_state(models):
    def run(model):
        for optimizer in [optimizers.SGD(0.1), optimizers.SGD(0.3)] * 2:
            train(model, optimizer, *batch(0))

    assert_alike(models, run)
    first, second = optimizers.Adam(), optimizers.Adam()
    for optimizer in first, second:
        train(models[1], optimizer, *batch(0))
    with pytest.raises(embank.InvalidArgumentError, match="in turns"):
        train(models[1], first, *batch(0))

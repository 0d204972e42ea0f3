"""Pairs of Keras models that differ only in where their embeddings live."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import embank.keras
from checks import noise

ROWS, DIM = 12, 3
ALL = np.arange(ROWS)


def plain(seed=0, **options):
    return layers.Embedding(ROWS, DIM, weights=[noise(seed, ROWS, DIM)], **options)


def head(units=1):
    return layers.Dense(units, kernel_initializer=keras.initializers.RandomNormal(0, 0.5, seed=1))


def on_top(layer, width=2):
    return keras.Sequential([keras.Input((width,), dtype="int64"), layer, layers.Flatten(), head()])


def twins(build, store, **options):
    """A model that `build` made, and another that is converted."""
    theirs, ours = build(), build()
    ours.set_weights(theirs.get_weights())
    return theirs, embank.keras.convert(ours, store, **options)


def assert_same_weights(ours, theirs, tolerance=2e-5):
    for got, expected in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def batch(seed, shape=(4, 2), distinct=False):
    random = np.random.default_rng(seed)
    ids = random.choice(ROWS, shape, replace=not distinct)
    return ids, random.normal(size=(shape[0], 1)).astype("float32")


def gradients_of(model, ids, targets):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(ids) - targets))
    return tape.gradient(loss, model.trainable_variables)


def train(model, optimizer, ids, targets, edit=list):
    optimizer.apply(edit(gradients_of(model, ids, targets)), model.trainable_variables)


class Cell(layers.Layer):
    state_size = DIM

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, step, states):
        state = keras.ops.tanh(self.inner(keras.ops.cast(step[:, 0], "int64")) + states[0] / 2)
        return state, [state]


class Mapped(layers.Layer):
    """Calls `inner` on each example, by `tf.map_fn` or `tf.vectorized_map`."""

    def __init__(self, inner, is_vectorized):
        super().__init__()
        self.inner, self.is_vectorized = inner, is_vectorized

    def call(self, ids):
        if self.is_vectorized:
            return tf.vectorized_map(self.inner, ids)
        return tf.map_fn(self.inner, ids, fn_output_signature=tf.float32)

    def compute_output_shape(self, shape):
        return (*shape, DIM)


class Tied(layers.Layer):
    """Scores its input's rows against every row."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, ids):
        scores = keras.ops.matmul(self.inner(ids), keras.ops.transpose(self.inner.embeddings))
        return scores[..., :DIM] / 4


def _time_distributed(layer, ids):
    return layers.TimeDistributed(layer)(ids[..., None])[:, :, 0]


# Each takes a layer and ids of shape (batch, any), and gives rows of shape (batch, any, DIM).
NESTINGS = {
    "direct": lambda layer, ids: layer(ids),
    "twice": lambda layer, ids: layer(ids) * layer((ids + 1) % ROWS),
    "nested": lambda layer, ids: keras.Sequential([layer, head(DIM)])(ids),
    "tied": lambda layer, ids: Tied(layer)(ids),
    "time_distributed": _time_distributed,
    "map_fn": lambda layer, ids: Mapped(layer, False)(ids),
    "vectorized_map": lambda layer, ids: Mapped(layer, True)(ids),
    "cell": lambda layer, ids: layers.RNN(Cell(layer), return_sequences=True)(
        keras.ops.cast(ids[..., None], "float32")
    ),
}


def nested_in(nesting, **options):
    ids = keras.Input((None,), dtype="int64")
    rows = NESTINGS[nesting](plain(**options), ids)
    return keras.Model(ids, head()(layers.GlobalAveragePooling1D()(rows)))

"""Fits a Keras model whose tables are in embank, and the same model in plain Keras.

python keras_model.py

It predicts a click from a user, an item, and the items that the user saw before. The last two
features share one table, and the history is ragged.
"""

import sys
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import embank
from embank.keras import EmbeddingCollection, FeatureConfig, TableConfig

USERS, ITEMS, DIM = 40, 20, 8
LEARNING_RATE, EPOCHS = 1.0, 5
TOLERANCE = 1e-4


def clicks(count: int = 2048) -> Any:
    """Users mostly see, and click on, the items of their own group, of which there are two."""
    random = np.random.default_rng(0)
    users, items = random.integers(USERS, size=count), random.integers(ITEMS, size=count)
    lengths = random.integers(6, size=count)
    seen = random.integers(ITEMS // 2, size=lengths.sum()) * 2 + np.repeat(users % 2, lengths)
    labels = random.random(count) < np.where(users % 2 == items % 2, 0.9, 0.1)
    history = tf.RaggedTensor.from_row_lengths(seen, lengths)
    inputs = {"user": users, "item": items, "history": history}
    return tf.data.Dataset.from_tensor_slices((inputs, labels.astype("float32"))).batch(64)


def on_embank(store: embank.Store) -> EmbeddingCollection:
    users = TableConfig(USERS, DIM, name="users")
    items = TableConfig(ITEMS, DIM, name="items", combiner="mean")
    features = {
        "user": FeatureConfig(users),
        "item": FeatureConfig(items),
        "history": FeatureConfig(items),
    }
    return EmbeddingCollection(store, features)


class PlainEmbeddings(keras.layers.Layer):  # type: ignore[misc]
    """The same features on Keras's own weights, which start from the store's rows."""

    def __init__(self, store: embank.Store) -> None:
        super().__init__()
        self.users = keras.Variable(store.table("users").pull(np.arange(USERS)))
        self.items = keras.Variable(store.table("items").pull(np.arange(ITEMS)))

    def call(self, inputs: dict[str, Any]) -> dict[str, Any]:
        history = inputs["history"]
        lengths = tf.cast(tf.maximum(history.row_lengths(), 1), "float32")
        return {
            "user": tf.gather(self.users.value, inputs["user"]),
            "item": tf.gather(self.items.value, inputs["item"]),
            "history": tf.reduce_sum(tf.gather(self.items.value, history), 1) / lengths[:, None],
        }

    def compute_output_shape(self, shapes: dict[str, Any]) -> dict[str, Any]:
        return dict.fromkeys(shapes, (None, DIM))


def fit(embeddings: Any) -> list[float]:
    """Gives the loss of each step. Nothing here knows where the rows live."""
    keras.utils.set_random_seed(0)
    inputs = {
        "user": keras.Input((), dtype="int64", name="user"),
        "item": keras.Input((), dtype="int64", name="item"),
        "history": keras.Input((None,), dtype="int64", ragged=True, name="history"),
    }
    rows = embeddings(inputs)
    matches = keras.layers.Concatenate()(
        [rows["item"] * rows["user"], rows["item"] * rows["history"]]
    )
    logits = keras.layers.Dense(1)(keras.layers.Dense(16, activation="tanh")(matches))
    model = keras.Model(inputs, logits)
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(LEARNING_RATE), loss)

    losses = []

    def note_loss(step: int, logs: dict[str, float]) -> None:
        losses.append(logs["loss"])
        model.reset_metrics()  # Keras reports a running mean, which would hide a gap.

    recorder = keras.callbacks.LambdaCallback(on_train_batch_end=note_loss)
    model.fit(clicks(), epochs=EPOCHS, shuffle=False, verbose=0, callbacks=[recorder])
    return losses


def main() -> int:
    with embank.open() as store:
        embeddings = on_embank(store)
        plain = np.array(fit(PlainEmbeddings(store)))
        ours = np.array(fit(embeddings))
    for epoch, losses in enumerate(np.stack([ours, plain], 1).reshape(EPOCHS, -1, 2).mean(1), 1):
        print(f"epoch {epoch}: loss {losses[0]:.6f}, in plain Keras {losses[1]:.6f}")
    gap = np.abs(ours - plain).max()
    print(f"largest gap to plain Keras over {len(ours)} steps: {gap:.1e}")
    return 0 if gap <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())

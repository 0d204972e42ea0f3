"""Keras's layers take a table as it is, follow it through an alter, and read checkpoints."""

import copy
import gc
import shutil
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import embank
import imported_table
from checks import assert_close
from embank.keras import (
    Embedding,
    EmbeddingBag,
    EmbeddingCollection,
    FeatureConfig,
    TableConfig,
    load_model,
)

ONE, BAG = np.array([1]), np.array([[1, 2]])
ROWS = np.arange(8, dtype=np.float32).reshape(4, 2)
SGD = embank.SGD(lr=0.5)


@pytest.fixture
def store(embedded):
    return embedded.open()


def stepper(layer):
    """Gives a graph's step with a gradient of 1, which says how far it moved the row."""
    optimizer = keras.optimizers.SGD(0.5)

    @tf.function
    def step(midway):
        with tf.GradientTape() as tape:
            before = tf.reduce_sum(layer(ONE))
        gradients = tape.gradient(before, layer.trainable_variables)
        tf.numpy_function(lambda: midway(), [], [])
        optimizer.apply(gradients, layer.trainable_variables)
        return before

    def movement(midway=int):
        return pytest.approx(float(step(lambda: [midway()][:0])) - layer.table.pull(ONE).item())

    return movement


def test_readers_repeat_none_of_the_trainers_options(store):
    options = {"dtype": "float16", "combiner": "sum", "vocabulary_size": 10, "ttl_steps": 100}
    table = store.create_table("t", 1, optimizer=SGD, initializer="ones", **options)
    spec, version = table.spec, store.version
    collection = EmbeddingCollection(store, [FeatureConfig(TableConfig(dim=1, name="t"))])
    assert_close(collection([tf.ragged.constant([[1, 2]])])[0], [[2]])
    assert_close(EmbeddingBag(store, "t", 1, mode="sum", dtype="mixed_float16")(BAG), [[2]])
    assert_close(EmbeddingBag(store, "t", 1)(BAG), [[1]])
    layer = Embedding.from_config(Embedding(store, "t", 1).get_config())
    assert (table.spec, store.version) == (spec, version)
    assert stepper(layer)() == 0.5
    for dim, stated in (2, {}), (1, {"optimizer": "adam"}), (1, {"dtype": "float32"}):
        with pytest.raises(embank.InvalidArgumentError, match=next(iter(stated), "dim")):
            Embedding(store, "t", dim, **stated)


def test_a_reader_leaves_an_imported_table_to_its_trainer(tmp_path):
    with embank.open(restore=imported_table.build(tmp_path)) as store:
        config = EmbeddingBag(store, "t", 4, mode="sum").get_config()
        config["tables"][0]["lr"] = 0.25
        EmbeddingBag.from_config(config)(BAG)
        assert store.table("t").spec.imported


RATES = {
    "own lr": {"optimizer": SGD},
    "number": {"learning_rate": 0.5},
    "followed": {"learning_rate": "optimizer"},
    "schedule": {"learning_rate": keras.optimizers.schedules.ExponentialDecay(0.5, 1, 1)},
}


@pytest.mark.parametrize("rate", RATES)
def test_no_step_after_an_alter_uses_the_old_rate(shared_node, connect, rate):
    store, name = connect(shared_node), rate.replace(" ", "_")
    table = connect(shared_node).create_table(name, 1, initializer="zeros")
    layer = Embedding(store, name, 1, **RATES[rate])
    config, movement = layer.get_config(), stepper(layer)
    assert movement(lambda: table.alter(dtype="float16")) == 0.5
    clone = Embedding.from_config(config)
    assert stepper(clone)() == 0.5
    layer.weights[0].assign(clone.weights[0])
    assert movement(lambda: table.alter(optimizer=embank.SGD(lr=0.125))) == 0.125
    for saved in config, layer.get_config():
        clone = Embedding.from_config(saved)
        assert stepper(clone)() == 0.125
        layer.weights[0].assign(clone.weights[0])


def test_a_config_of_the_release_states_no_default_rate(store):
    config = Embedding(store, "t", 1, optimizer=SGD, initializer="zeros").get_config()

    def movement(lr):
        table = {"name": "t", "dim": 1, "combiner": "mean", "lr": lr, "learning_rate": None}
        return stepper(Embedding.from_config({**config, "tables": [table]}))()

    assert (movement(0.01), movement(0.25)) == (0.5, 0.25)
    store.table("t").alter(optimizer=embank.SGD(lr=0.125))
    assert movement(0.25) == 0.125


def test_a_graph_follows_the_combiner_and_reports_a_rename(shared_node, connect):
    store, other = connect(shared_node), connect(shared_node)
    layer = EmbeddingCollection(
        store, [FeatureConfig(TableConfig(dim=1, name="bags", initializer="ones"), pooled=True)]
    )
    weights = tf.constant([[-3.0, -4.0]])

    @tf.function
    def pooled():
        with tf.GradientTape() as tape:
            tape.watch(weights)
            (output,) = layer([BAG], [weights])
        return output, tape.gradient(output, weights)

    for combiner, expected in ("sqrtn", -1.4), ("sum", -7), ("mean", 1):
        other.table("bags").alter(combiner=combiner)
        output, gradient = pooled()
        assert_close(output, [[expected]])
        assert np.isfinite(gradient).all()
    other.rename_table("bags", "renamed")
    with pytest.raises(embank.NotFoundError, match="'bags'"), embank.keras.unwrap_errors():
        pooled()


def checkpoint_of(store, rows):
    """Gives a view of `rows`. The live table has moved on since."""
    table = store.create_table("t", 2, optimizer=SGD, combiner="sum")
    table.assign(range(4), rows)
    view = store.at(store.checkpoint(full=True))
    table.assign(range(4), -rows)
    return view


def model_on(*sources):
    ids = keras.Input((2,), dtype="int64")
    rows = [EmbeddingBag(source, "t", 2, mode="sum")(ids) for source in sources]
    joined = keras.layers.Concatenate(name="rows")(rows)
    model = keras.Model(ids, keras.layers.Dense(1, kernel_initializer="ones")(joined))
    model.compile("adam", "mse")
    return model


def rows_of(model):
    return keras.Model(model.input, model.get_layer("rows").output)(BAG)


def test_a_model_mixes_a_checkpoints_table_with_the_live_one(store, tmp_path):
    with checkpoint_of(store, ROWS) as view:
        model = model_on(view, store)
    model.trainable = True
    assert [layer.trainable for layer in model.layers[1:3]] == [False, True]
    model.fit(BAG, np.ones(1), verbose=0)
    trained = rows_of(model)
    assert_close(trained[:, :2], ROWS[BAG].sum(1))
    assert store.table("t").steps == 1
    assert (model.get_weights()[-2] != 1).all()
    path, expected = tmp_path / "model.keras", model.predict(BAG, verbose=0)
    model.save(path)
    assert_close(copy.deepcopy(model)(BAG), expected)
    del model
    keras.backend.clear_session()
    gc.collect()
    later = store.at(store.checkpoint())
    for source in store, later:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Skipping variable loading")
            loaded = load_model(path, source)
        assert_close(rows_of(loaded), trained)
        assert_close(loaded(BAG), expected)
        assert len(loaded.trainable_weights) == (3 if source is store else 2)
    loaded.fit(BAG, np.ones(1), verbose=0)
    assert store.table("t").steps == 1


def test_a_frozen_model_finds_its_checkpoint_or_takes_another(store, tmp_path):
    view, path = checkpoint_of(store, ROWS), tmp_path / "model.keras"
    moved = shutil.copytree(view.path, tmp_path / "moved")
    model = model_on(embank.Checkpoint(moved))
    model.fit(BAG, np.ones(1), verbose=0)
    assert (model.get_weights()[-2] != 1).all()
    model.save(path)
    del model
    keras.backend.clear_session()
    gc.collect()
    assert_close(rows_of(load_model(path, checkpoint_of(store, 2 * ROWS))), 2 * ROWS[BAG].sum(1))
    with embank.open() as empty:
        assert_close(rows_of(load_model(path, empty)), ROWS[BAG].sum(1))
        keras.backend.clear_session()
        gc.collect()
        shutil.rmtree(moved)
        with pytest.raises(embank.NotFoundError, match="checkpoints="):
            load_model(path, empty)
        assert_close(rows_of(load_model(path, empty, checkpoints=[view])), ROWS[BAG].sum(1))


def test_a_missing_table_or_another_dim_is_refused(store):
    view = checkpoint_of(store, ROWS)
    with pytest.raises(embank.NotFoundError, match="'u' is not in the checkpoint"):
        Embedding(view, "u", 2)
    with pytest.raises(embank.InvalidArgumentError, match=r"'t'.*dim"):
        EmbeddingCollection(view, [FeatureConfig(TableConfig(dim=3, name="t"))])

"""Weights that are saved, loaded or copied bring their rows along, or are refused."""

import copy
import gc
import pickle
import shutil

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

import embank
from checks import assert_close, assert_same_bits, noise
from embank.keras import Checkpoints, Embedding, load_model
from embank.keras._weights import rows as _rows
from keras_twins import ALL, DIM, ROWS, assert_same_weights, batch, on_top, plain, train, twins

DATA = batch(0, (8, 2))


@pytest.fixture
def store(tmp_path):
    with embank.open(tmp_path / "store") as store:
        yield store


@pytest.fixture
def no_copies(monkeypatch):
    """Every table counts as too large for `get_weights` to copy."""
    monkeypatch.setattr(_rows, "MAX_COPIED_NUMBERS", -1)


def model_on(store, name="t"):
    model = on_top(Embedding(store, name, DIM, seed=1))
    model.compile(keras.optimizers.Adam(0.1), "mse", run_eagerly=True)
    return model


def fit(model, *given, epochs=1):
    return model.fit(*DATA, epochs=epochs, shuffle=False, verbose=0, callbacks=list(given)).history


def outputs(model):
    return model(ALL.reshape(-1, 2)).numpy()


def tags(store):
    return [tag for info in store.checkpoints() for tag in info.tags]


class FirstIsBest(callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        logs["val_loss"] = epoch
        if epoch == 0:
            self.best = outputs(self.model)


@pytest.mark.usefixtures("no_copies")
@pytest.mark.parametrize(
    "where", ["directory", "memory", pytest.param("node", marks=pytest.mark.long)]
)
def test_the_best_model_comes_back_with_its_rows(store, tmp_path, request, where):
    if where == "node":
        store = request.getfixturevalue("served").open()
    store = embank.open() if where == "memory" else store
    model, judge, path = model_on(store), FirstIsBest(), tmp_path / "best.keras"
    stop = callbacks.EarlyStopping(restore_best_weights=True, patience=2)
    fit(
        model,
        judge,
        stop,
        callbacks.ModelCheckpoint(path, save_best_only=True),
        Checkpoints(),
        epochs=9,
    )
    assert_same_bits(outputs(model), judge.best)
    fit(model)
    assert_same_bits(outputs(load_model(path, store)), judge.best)
    with pytest.raises(embank.InvalidArgumentError, match="a loaded model, which has changed"):
        outputs(model)
    model.load_weights(path)
    assert_same_bits(outputs(model), judge.best)


@pytest.mark.parametrize("include_rows", [True, False])
def test_a_saved_model_fills_an_empty_store(store, tmp_path, include_rows):
    model, path, empty = model_on(store), tmp_path / "m.keras", embank.open()
    fit(model, Checkpoints(include_rows=include_rows))
    model.save(path)
    loaded = load_model(path, empty)
    for each in model, loaded:
        fit(each)
    assert_same_bits(outputs(loaded), outputs(model))
    with pytest.raises(embank.InvalidArgumentError, match="legacy format"):
        model.save(tmp_path / "m.h5")
    if not include_rows:
        store.close()
        shutil.rmtree(tmp_path / "store")
        with pytest.raises(embank.NotFoundError, match="include_rows=True"):
            load_model(path, empty := embank.open())
        assert not empty.tables()


def test_a_new_optimizer_starts_afresh_on_a_loaded_model(store, tmp_path):
    model, path = model_on(store), tmp_path / "m.keras"
    fit(model, Checkpoints())
    model.save(path)
    loaded = load_model(path, embank.open(), compile=False)
    for each in model, loaded:
        train(each, keras.optimizers.Adam(0.1), *DATA)
    assert_same_bits(outputs(loaded), outputs(model))


def test_a_small_table_needs_no_callback_for_the_best_weights(store):
    model, judge = model_on(store), FirstIsBest()
    fit(model, judge, callbacks.EarlyStopping(restore_best_weights=True), epochs=9)
    assert_same_bits(outputs(model), judge.best)


def test_a_backup_resumes_exactly_and_its_checkpoints_go_with_it(embedded, tmp_path):
    def crash(epoch, _):
        if epoch == 2:
            raise KeyboardInterrupt

    def run(store, *more):
        model = model_on(store)
        fit(model, *more, callbacks.BackupAndRestore(tmp_path / "backup"), Checkpoints(), epochs=4)
        return outputs(model)

    expected = run(embank.open())
    with embedded.open() as store:
        with pytest.raises(KeyboardInterrupt):
            run(store, callbacks.LambdaCallback(on_epoch_end=crash))
        assert (store.table("t").steps, len(tags(store))) == (3, 1)
    with embedded.open() as store:
        assert_same_bits(run(store), expected)
        assert not tags(store)


@pytest.mark.parametrize("whole", [True, False])
def test_the_functions_of_keras_saving_keep_rows_and_accumulated_gradients(tmp_path, whole):
    store, path = embank.open(), tmp_path / ("m.keras" if whole else "m.weights.h5")
    ids = keras.Input((2,), dtype="int64")
    model = keras.Model(ids, (Embedding(store, "a", 1)(ids) + Embedding(store, "b", 1)(ids))[:, 0])
    optimizer = keras.optimizers.Adam(0.1, gradient_accumulation_steps=2)
    model.compile(optimizer, "mse", run_eagerly=True)
    fit(model, Checkpoints(), epochs=3)
    (tf.keras.models.save_model if whole else keras.saving.save_weights)(model, path)
    fit(model)
    expected = outputs(model)
    if whole:
        model = load_model(path, embank.open())
    else:
        keras.saving.load_weights(model, path)
    fit(model)
    assert_close(outputs(model), expected)


def test_a_load_never_changes_the_rows_of_another_loaded_model_in_silence(tmp_path):
    model, store = model_on(embank.open()), embank.open()
    fit(model, Checkpoints(), callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"), epochs=2)
    built, first = model_on(store), load_model(tmp_path / "1.keras", store)
    twin = load_model(tmp_path / "1.keras", store)
    train(twin, keras.optimizers.SGD(), *DATA)
    for stale in built, first:
        with pytest.raises(embank.InvalidArgumentError, match="a loaded model"):
            outputs(stale)
    built.load_weights(tmp_path / "2.keras")
    assert_same_bits(outputs(built), outputs(model))
    with pytest.raises(embank.InvalidArgumentError, match="a loaded model"):
        outputs(twin)


def by_file(name):
    def save(model, folder):
        (model.save_weights if name.endswith(".weights.h5") else model.save)(folder / name)
        return lambda: model.load_weights(folder / name)

    return save


def by_list(model, _):
    weights = model.get_weights()
    return lambda: model.set_weights(weights)


def by_pickled_list(model, _):
    weights = pickle.dumps(model.get_weights())
    return lambda: model.set_weights(pickle.loads(weights))


def by_variable(model, _):
    values = [weight.numpy() for weight in model.weights]
    return lambda: [w.assign(value) for w, value in zip(model.weights, values, strict=True)]


def by_tensorflow(model, folder):
    path = tf.train.Checkpoint(model=model).write(str(folder / "tf"))
    return lambda: tf.train.Checkpoint(model=model).read(path).expect_partial()


@pytest.mark.usefixtures("no_copies")
@pytest.mark.parametrize(
    "save",
    [
        *map(by_file, ["m.keras", "m.weights.h5", "m.h5"]),
        by_list,
        by_pickled_list,
        by_variable,
        by_tensorflow,
    ],
)
def test_without_the_callback_weights_load_only_onto_their_own_rows(store, tmp_path, save):
    model = model_on(store)
    fit(model)
    load = save(model, tmp_path)
    load()
    fit(model)
    latest = outputs(model)
    with pytest.raises(embank.ConflictError, match=r"table 't'.*embank\.keras\.Checkpoints\(\)"):
        load()
    if save is not by_tensorflow:  # It has its own order, and takes nothing back.
        assert_same_bits(outputs(model), latest)


def test_the_ways_past_a_mismatch(store, tmp_path):
    model, path = model_on(store), tmp_path / "m.keras"
    fit(model)
    model.save(path)
    saved, checkpoint, kernel = outputs(model), store.checkpoint(), model.get_weights()[1]
    fit(model)
    with pytest.raises(embank.ConflictError, match="strict=False"):
        load_model(path, store)
    assert_same_bits(load_model(path, store, strict=False).get_weights()[1], kernel)
    assert_same_bits(outputs(load_model(path, store.at(checkpoint))), saved)
    with pytest.warns(UserWarning, match="other rows"):
        model.load_weights(path, skip_mismatch=True)
    assert store.table("t").steps == 2
    store.restore(checkpoint)
    assert_same_bits(outputs(load_model(path, store)), saved)


def test_a_file_without_marks_loads_as_it_always_did(store, tmp_path):
    model, path = model_on(store), tmp_path / "m.weights.h5"
    fit(model)
    model.save_weights(path)
    kernel = model.get_weights()[1]
    with h5py.File(path, "r+") as file:
        entries = file["layers/embedding/vars"]
        entries["0"][:] = 0
        del entries["embank_config"]
    fit(model)
    model.load_weights(path)
    assert_same_bits(model.get_weights()[1], kernel)


def test_an_average_of_marks_is_refused_with_nothing_changed(store):
    model = model_on(store)
    first = model.get_weights()
    fit(model)
    mean = [(a + b) / 2 for a, b in zip(first, model.get_weights(), strict=True)]
    with pytest.raises(embank.ConflictError):
        model.set_weights(mean)
    assert store.table("t").steps == 1


@pytest.mark.usefixtures("no_copies")
@pytest.mark.long
def test_weights_in_memory_keep_their_checkpoint_without_a_tag(config_file, tmp_path):
    with embank.open(tmp_path / "store", config=config_file("[checkpoint]\nkeep = 1")) as store:
        model = model_on(store)
        fit(model, Checkpoints())
        weights, expected = copy.deepcopy(model.get_weights()), outputs(model)
        for _ in range(4):
            fit(model)
            model.get_weights()
            gc.collect()
        assert not tags(store)
        model.set_weights(weights)
        assert_same_bits(outputs(model), expected)


@pytest.mark.parametrize("duplicate", [keras.models.clone_model, copy.deepcopy])
def test_a_copy_is_an_error_once_the_other_has_trained(store, duplicate):
    model = model_on(store)
    other = duplicate(model)
    outputs(other)
    for trained, left in (model, other), (other, model):
        train(trained, keras.optimizers.SGD(), *DATA)
        for use in (
            outputs,
            lambda m: m.get_weights(),
            lambda m: outputs(keras.models.clone_model(m)),
        ):
            with pytest.raises(embank.InvalidArgumentError, match="a clone, a copy"):
                use(left)
        left.set_weights(trained.get_weights())
        assert_same_bits(outputs(left), outputs(trained))


def test_a_table_with_a_vocabulary_is_a_matrix_among_the_weights(store, tmp_path):
    models = twins(lambda: on_top(plain()), store)
    models[0].save_weights(tmp_path / "plain.weights.h5")
    data = batch(2, (6, 2), distinct=True)
    for model in models:
        optimizer, first = keras.optimizers.Adagrad(0.5), model.get_weights()
        train(model, optimizer, *data)
        model.set_weights([(a + b) / 2 for a, b in zip(first, model.get_weights(), strict=True)])
        train(model, optimizer, *data)
    assert_same_weights(*models)
    layer = models[1].layers[0]
    layer.embeddings.assign(np.ones((ROWS, DIM)))
    assert_close(layer.get_weights()[0], np.ones((ROWS, DIM)))
    models[1].load_weights(tmp_path / "plain.weights.h5")
    assert_close(layer.table.pull(ALL), noise(0, ROWS, DIM))
    for wrong in np.ones((ROWS + 1, DIM)), np.full((ROWS, DIM), np.nan):
        with pytest.raises(embank.InvalidArgumentError, match="its weights"):
            layer.set_weights([wrong])


def test_the_weight_and_embeddings_read_and_take_the_matrix(store):
    def run(model):
        weight, matrix = model.weights[0], model.layers[0].embeddings
        weight.assign(tf.constant(2 * weight.numpy()))
        matrix.assign_sub(matrix / 4)
        return np.array(weight), weight[2], 1 - matrix**2, noise(1, 2, ROWS) @ matrix

    models = twins(lambda: on_top(plain()), store)
    for expected, got in zip(*map(run, models), strict=True):
        assert_close(got, expected)
    with pytest.raises(embank.InvalidArgumentError, match="by hand"):
        models[1].weights[0].assign(np.zeros(models[1].weights[0].shape))


def test_the_files_of_a_plain_model_give_their_matrix_or_name_the_way(store, tmp_path):
    theirs, ours = models = twins(lambda: on_top(plain()), store)
    for seed, model in enumerate(models):
        model.compile("adam", "mse")
        train(model, model.optimizer, *batch(seed))
    for name in "m.keras", "m.h5":
        theirs.save(tmp_path / name)
        with pytest.raises(embank.InvalidArgumentError, match="then convert that"):
            ours.load_weights(tmp_path / name)
    path = tf.train.Checkpoint(layer=theirs.layers[0]).write(str(tmp_path / "tf"))
    tf.train.Checkpoint(layer=ours.layers[0]).read(path).expect_partial()
    assert_same_bits(ours.get_weights()[0], theirs.get_weights()[0])


def test_a_table_without_a_vocabulary_takes_a_matrix_but_gives_none(store):
    layer, matrix = Embedding(store, "t", DIM), noise(0, ROWS, DIM)
    layer.set_weights([matrix])
    assert_same_bits(layer.table.pull(ALL), matrix)
    with pytest.raises(embank.InvalidArgumentError, match="vocabulary_size"):
        layer.get_weights()
    assert_same_bits(Embedding(store, "u", DIM, weights=[matrix]).get_weights()[0], matrix)

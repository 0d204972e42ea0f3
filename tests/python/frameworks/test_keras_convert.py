"""embank.keras.convert."""

import copy

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import embank
from checks import assert_close
from embank.keras import Checkpoints, Embedding, convert, load_model
from keras_twins import DIM, ROWS, assert_same_weights, batch, head, on_top, plain, train, twins

IDS = np.arange(16).reshape(8, 2) % ROWS
DATA = IDS, batch(0, (8, 2))[1]


@pytest.fixture
def store(tmp_path):
    with embank.open(tmp_path / "store") as store:
        yield store


@keras.saving.register_keras_serializable("tests")
class Towers(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.users = layers.Embedding(ROWS, DIM, mask_zero=True)
        self.more = [layers.Embedding(ROWS, DIM), layers.Embedding(ROWS, DIM, name="ages")]
        self.pool, self.head = layers.GlobalAveragePooling1D(), head()

    def call(self, ids):
        rest = sum(layer(ids)[:, 0] for layer in self.more)
        return self.head(self.pool(self.users(ids)) + rest)


def towers():
    model = Towers()
    model(IDS)
    return model


def functional():
    ids, shared = keras.Input((2,), dtype="int64"), plain(1, mask_zero=True)
    inner = keras.Sequential([plain(2, trainable=False), head(DIM)])
    parts = [shared(ids), shared((ids + 1) % ROWS), inner(ids), plain(3)(ids)]
    pooled = [layers.GlobalAveragePooling1D()(part) for part in parts]
    return keras.Model(ids, head()(layers.Concatenate()(pooled)))


def fit(model, **options):
    return model.fit(*DATA, batch_size=4, shuffle=False, verbose=0, **options).history["loss"]


@pytest.mark.parametrize(
    ("build", "names"),
    [
        (lambda: on_top(plain()), {"embedding"}),
        (functional, {"embedding", "embedding_1", "sequential.embedding"}),
        (towers, {"users", "embedding", "ages"}),
    ],
)
def test_a_converted_model_trains_like_its_original_under_names_of_its_own(store, build, names):
    models = twins(build, store)
    assert set(store.tables()) == names
    for model in models:
        train(model, keras.optimizers.SGD(0.5), *DATA)
    assert_same_weights(*models)
    assert not any(isinstance(each, layers.Embedding) for each in models[1]._flatten_layers())
    assert len(models[0].trainable_weights) == len(models[1].trainable_weights)


@pytest.mark.long
def test_a_model_may_be_converted_between_two_fits(store):
    models = on_top(plain()), on_top(plain())
    layer = models[1].layers[0]
    for model in models:
        model.compile(keras.optimizers.SGD(0.5), "mse", jit_compile=False)
        fit(model)
    assert convert(models[1], store) is models[1]
    assert_close(*map(fit, models))
    assert_same_weights(*models)
    assert isinstance(layer, Embedding)
    assert (layer.table.steps, layer.input_dim, layer.output_dim) == (2, ROWS, DIM)


def test_nothing_goes_on_with_the_weight_from_before(store):
    def build():
        layer, ids = plain(), keras.Input((2,), dtype="int64")
        rows, weight = layer(ids)[:, 0], layer.embeddings
        tied = layers.Lambda(lambda rows: tf.matmul(rows, weight, transpose_b=True))
        return keras.Model(ids, head()(tied(rows)))

    models = twins(build, store)
    for model in models:
        train(model, keras.optimizers.SGD(0.5), *DATA)
    assert_same_weights(*models)

    model = on_top(plain())
    model.layers[0].purpose = "users"
    variables, traced = model.trainable_variables, tf.function(model).get_concrete_function(IDS)
    assert convert(model, store, prefix="b/").layers[0].purpose == "users"
    with tf.GradientTape() as tape:
        loss = model(IDS)
    with pytest.raises(embank.InvalidArgumentError, match="after convert"):
        tape.gradient(loss, variables)
    with pytest.raises(tf.errors.InvalidArgumentError):
        traced(IDS)


def test_a_model_round_the_converted_one_is_traced_again(store):
    inner = on_top(plain())
    outer = keras.Sequential([inner])
    outer.predict_on_batch(IDS)
    train(convert(inner, store), keras.optimizers.SGD(0.5), *DATA)
    assert_close(outer.predict_on_batch(IDS), inner(IDS))


def test_a_subclassed_model_can_be_copied(store):
    model = convert(towers(), store)
    train(model, keras.optimizers.SGD(0.5), *DATA)
    assert_close(copy.deepcopy(model)(IDS), model(IDS))


def test_a_restart_finds_its_rows_and_another_model_does_not(embedded):
    with embedded.open() as store:
        model = convert(Towers(), store, embank.SGD(lr=1.0))
        model(IDS)
        train(model, keras.optimizers.RMSprop(), *DATA)
        rows = model.users.get_weights()[0]
    with embedded.open() as store:
        again = convert(towers(), store)
        assert_close(again.users.get_weights()[0], rows)
        for other in towers(), on_top(plain()):
            with pytest.raises(embank.ConflictError, match="prefix="):
                convert(other, store)
        assert "b/embedding" in convert(other, store, prefix="b/").layers[0].table.name


def test_a_second_fold_does_not_train_on_from_the_rows_of_the_first(store):
    def step(model):
        train(model, keras.optimizers.SGD(0.5), *DATA)

    model = convert(towers(), store)
    step(model)
    weights, outputs = model.get_weights(), model(IDS)
    model = convert(towers(), store)
    assert_close(model.users.get_weights()[0], store.table("users").pull(range(ROWS)))
    with embank.keras.unwrap_errors(), pytest.raises(embank.ConflictError, match="over folds"):
        step(model)
    model.set_weights(weights)
    assert_close(model(IDS), outputs)
    step(model)


@pytest.mark.parametrize("optimizer", [pytest.param("sgd", marks=pytest.mark.long), "adam"])
def test_a_subclassed_model_is_converted_again_when_it_is_loaded(store, tmp_path, optimizer):
    model, path = convert(towers(), store), tmp_path / "m.keras"
    model.compile(optimizer, "mse", run_eagerly=True)
    fit(model, callbacks=[Checkpoints()])
    model.save(path)
    expected = fit(model)
    weights = model.get_weights()
    loaded = load_model(path, store)
    assert_close(fit(loaded), expected)
    for got, wanted in zip(loaded.get_weights(), weights, strict=True):
        assert_close(got, wanted)
    with pytest.raises(embank.InvalidArgumentError, match="Convert the model before load_weights"):
        towers().load_weights(path)


def test_layers_can_be_left_out_and_a_checkpoint_gives_frozen_ones(store):
    model = convert(towers(), store, exclude=["users", "ages"])
    assert store.tables() == ["embedding"]
    frozen = convert(towers(), store.at(store.checkpoint()), exclude=["users", "ages"]).more[0]
    assert not frozen.trainable_weights
    assert_close(frozen(IDS), model.more[0](IDS))


class Scaled(layers.Embedding):
    def call(self, ids):
        return 2 * super().call(ids)


class Lazy(keras.Model):
    def build(self, _):
        self.rows = plain()


def holding_the_weight():
    model = towers()
    model.head.__dict__["tied"] = model.users.embeddings
    return model


def with_optimizer_state():
    model = on_top(plain())
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def beside_a_good_one(layer):
    ids = keras.Input((), dtype="int64")
    return keras.Model(ids, plain()(ids) + layer(ids))


OBSTACLES = {
    "embeddings_regularizer": lambda: beside_a_good_one(plain(embeddings_regularizer="l2")),
    "embeddings_constraint": lambda: beside_a_good_one(plain(embeddings_constraint="unit_norm")),
    "LoRA": lambda: beside_a_good_one(layers.Embedding(ROWS, DIM, lora_rank=1)),
    "code of its own": lambda: beside_a_good_one(Scaled(ROWS, DIM)),
    "a NaN": lambda: beside_a_good_one(
        layers.Embedding(1, DIM, weights=[np.full((1, DIM), np.nan)])
    ),
    "holds its weight too": holding_the_weight,
    "with a new optimizer": with_optimizer_state,
    "is not built": Lazy,
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_a_refusal_changes_nothing(store, cause):
    model = OBSTACLES[cause]()
    with pytest.raises(embank.InvalidArgumentError, match=cause):
        convert(model, store)
    assert not store.tables()
    assert not any(isinstance(each, Embedding) for each in model._flatten_layers())

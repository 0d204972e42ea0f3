"""embank.keras against plain Keras and TensorFlow."""

import copy
import re
import threading
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import embank
import embank.keras
from embank.keras import Embedding, EmbeddingBag, EmbeddingCollection, FeatureConfig, TableConfig
from support import ROOT, reference_cases, run_python

VOCABULARY, DIM, LR = 12, 3, 0.3
ALL = np.arange(VOCABULARY)
RAGGED = tf.ragged.constant([[3, 1, 3, 7], [], [5]], tf.int64)


@pytest.fixture
def store(embedded_store):
    return embedded_store


@pytest.fixture
def mixed_float16():
    keras.config.set_dtype_policy("mixed_float16")
    yield
    keras.config.set_dtype_policy("float32")


def close(actual, expected, tolerance=1e-5):
    if isinstance(expected, tf.RaggedTensor):
        np.testing.assert_array_equal(actual.row_splits, expected.row_splits)
        actual, expected = actual.flat_values, expected.flat_values
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def examples(count=32):
    """No batch of 4 repeats an id, since Keras's Adagrad and clipping do not sum duplicates."""
    random = np.random.default_rng(0)
    ids = np.concatenate([random.permutation(VOCABULARY)[:8] for _ in range(count // 4)])
    return ids.reshape(count, 2), random.normal(size=(count, 1)).astype("float32")


def head():
    kernel = keras.initializers.RandomNormal(stddev=0.5, seed=1)
    return keras.layers.Dense(1, kernel_initializer=kernel)


def on_top(layer):
    return keras.Sequential(
        [keras.Input((2,), dtype="int64"), layer, keras.layers.Flatten(), head()]
    )


def twin_of(layer, **options):
    plain = keras.layers.Embedding(VOCABULARY, DIM, **options)
    plain.build()
    plain.set_weights([layer.table.pull(ALL)])
    return plain


def fit(model, data=None, epochs=2, **options):
    history = model.fit(
        *(data or examples()), batch_size=4, epochs=epochs, shuffle=False, verbose=0, **options
    )
    return history.history["loss"]


def assert_trains_alike(layer, optimizer, build=on_top, tolerance=1e-5, callbacks=list, **options):
    """Gives the model, after a fit that ended where plain Keras's did."""
    plain, start = twin_of(layer), layer.table.pull(ALL)
    models = build(layer), build(plain)
    for model in models:
        model.compile(optimizer(), "mse", **options)
    ours, theirs = (fit(model, callbacks=callbacks()) for model in models)
    close(ours, theirs, tolerance)
    close(layer.table.pull(ALL), plain.get_weights()[0], tolerance)
    close(models[0].get_weights()[-2], models[1].get_weights()[-2], tolerance)
    assert np.abs(layer.table.pull(ALL) - start).max() > 20 * tolerance
    return models[0]


def sgd(**options):
    return lambda: keras.optimizers.SGD(LR, **options)


def users(store, name="users", **options):
    return Embedding(store, name, DIM, **{"optimizer": embank.SGD(lr=LR), **options})


def step(layer, *inputs, by=1.0, optimizer=None):
    """One step of a custom loop, whose output gradient is `by`. Gives the output."""
    with tf.GradientTape() as tape:
        output = layer(*inputs)
        loss = sum(tf.reduce_sum(each * by) for each in tf.nest.flatten(output))
    variables = layer.trainable_variables
    (optimizer or keras.optimizers.SGD()).apply(tape.gradient(loss, variables), variables)
    return output


def count_calls(monkeypatch, store, method):
    calls, real = [], getattr(store, method)
    monkeypatch.setattr(store, method, lambda *a, **k: calls.append(a) or real(*a, **k))
    return calls


# model.fit


@pytest.mark.parametrize(
    "options", [{}, {"run_eagerly": True}, {"steps_per_execution": 3}], ids=lambda o: "".join(o)
)
def test_fit_follows_plain_keras_with_one_push_a_step(store, options):
    layer = users(store)
    model = assert_trains_alike(layer, sgd(), **options)
    assert layer.table.steps == 16
    version = store.version
    ids, targets = examples()
    error = model.predict(ids, verbose=0) - targets
    close(model.evaluate(ids, targets, verbose=0), np.mean(error**2))
    model(ids, training=True)
    assert store.version == version


def test_a_pull_waits_for_the_push_of_the_step_before(store, monkeypatch):
    """The push lingers, to give a pull that was not ordered after it every chance to overtake."""
    events, pulled = [], threading.Event()
    pull, push = store.pull, store._push

    def lingering_push(*args, **options):
        pulled.clear()
        pulled.wait(0.02)
        events.append("push")
        return push(*args, **options)

    monkeypatch.setattr(store, "_push", lingering_push)
    monkeypatch.setattr(
        store, "pull", lambda ids: (events.append("pull"), pulled.set(), pull(ids))[2]
    )
    model = on_top(users(store))
    model.compile("sgd", "mse", steps_per_execution=4)
    model.unrolled_steps_per_execution = 2
    fit(model, epochs=1)
    assert events == ["pull", "push"] * 8


def test_a_layer_called_twice_and_a_shared_table_make_one_step(serve, connect):
    store = connect(serve('[training]\nmode = "sync"'))  # It refuses a push from a stale pull.
    layer, sibling = (users(store, optimizer=embank.Adagrad(lr=LR)) for _ in range(2))
    other = users(store, "other")
    ids = keras.Input((), dtype="int64")
    model = keras.Model(ids, layer(ids) + 2 * layer(ids) - 4 * sibling(ids) + other(ids))
    model.compile("sgd", lambda _, output: keras.ops.sum(output))
    start, version = layer.table.pull([5]), store.version
    model.train_on_batch(np.array([5]), np.zeros(1))
    assert (store.version, layer.table.steps, other.table.steps) == (version + 1, 1, 1)
    after = layer.table.retrieve([5])
    close(after.slots["accumulator"], np.ones((1, DIM)))
    close(after.rows, start + LR)


@pytest.mark.parametrize(
    "options",
    [
        {"global_clipnorm": 0.2},
        {"clipnorm": 0.2},
        {"gradient_accumulation_steps": 2},
    ],
    ids=lambda options: "".join(options),
)
def test_the_options_of_a_keras_optimizer_reach_the_rows(store, options):
    layer = users(store)
    assert_trains_alike(layer, sgd(**options))
    assert layer.table.steps == 16 // options.get("gradient_accumulation_steps", 1)


@pytest.mark.parametrize("eager", [True, False])
def test_accumulation_goes_on_after_a_refused_push(store, eager):
    layer, (ids, targets) = users(store), examples()
    model = on_top(layer)
    model.compile(sgd(gradient_accumulation_steps=2)(), "mse", run_eagerly=eager)
    model.train_on_batch(ids, targets * np.nan)
    with pytest.raises(embank.InvalidArgumentError, match="NaN"), embank.keras.unwrap_errors():
        model.train_on_batch(ids, targets)
    for _ in range(2):
        model.train_on_batch(ids, targets)
    assert layer.table.steps == 1
    assert np.isfinite(model(ids)).all()


def test_a_fixed_loss_scale_is_taken_out_again(store):
    layer = users(store, initializer="zeros")
    step(layer, ALL, by=64.0, optimizer=keras.optimizers.SGD(loss_scale_factor=64.0))
    close(layer.table.pull(ALL), np.full((VOCABULARY, DIM), -LR))


def test_loss_scaling_skips_the_steps_that_overflow(store, mixed_float16):
    layer = users(store)
    assert layer(np.array([1])).dtype == tf.float16
    assert layer.table.spec.dtype == "float32"

    def scaled():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(LR), initial_scale=2.0**19)

    model = assert_trains_alike(layer, scaled, tolerance=3e-3)
    assert 0 < layer.table.steps == int(model.optimizer.iterations) < 16


def test_a_schedule_sets_the_rate_of_each_push(store):
    schedule = keras.optimizers.schedules.ExponentialDecay(LR, 4, 0.5)
    assert_trains_alike(
        users(store, learning_rate=schedule), lambda: keras.optimizers.SGD(schedule)
    )


def test_the_rate_can_follow_the_optimizer_through_a_callback(store):
    layer = users(store, optimizer=embank.SGD(lr=9.0), learning_rate="optimizer")
    halve = keras.callbacks.LearningRateScheduler
    assert_trains_alike(layer, sgd(), callbacks=lambda: [halve(lambda _, rate: rate / 2)])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {"momentum": 0.8, "nesterov": True}),
        ("Adagrad", {"initial_accumulator_value": 0.3}),
        ("Adam", {"beta_1": 0.7, "beta_2": 0.8, "amsgrad": True}),
        ("AdamW", {"weight_decay": 0.2}),
        (
            "Ftrl",
            {"l1_regularization_strength": 0.01, "l2_regularization_strength": 0.1, "beta": 0.2},
        ),
    ],
)
def test_a_keras_optimizer_stands_for_the_tables(store, kind, options):
    ours, theirs = (getattr(keras.optimizers, kind)(0.1, **options) for _ in range(2))
    layer = users(store, optimizer=ours)
    plain = twin_of(layer)
    for rate, by in (0.1, 1.0), (0.05, -0.3), (0.2, 0.5):
        ours.learning_rate = theirs.learning_rate = rate
        step(layer, ALL, by=by, optimizer=ours)
        step(plain, ALL, by=by, optimizer=theirs)
    close(layer.table.pull(ALL), plain.get_weights()[0])


def test_a_keras_initializer_stands_for_the_tables(store):
    layer = users(store, initializer=keras.initializers.RandomUniform(2.0, 3.0))
    assert layer.table.spec.initializer == embank.Uniform(2.0, 3.0)


def test_the_rate_of_a_keras_optimizer_may_be_a_function(store):
    optimizer = keras.optimizers.SGD(lambda: 0.1)
    assert Embedding(store, "t", 2, optimizer=optimizer).table.lr == 0.1


def test_jit_compile_is_turned_off_with_keras_own_warning(store):
    model = on_top(users(store))
    with pytest.warns(UserWarning, match="Proceeding with `jit_compile=False`"):
        model.compile("sgd", "mse", jit_compile=True)
    fit(model, epochs=1)
    assert store.table("users").steps == 8


def test_a_frozen_layer_is_not_pushed(store):
    frozen, thawed = users(store, "frozen"), users(store, "thawed", trainable=False)
    assert not thawed.trainable_weights
    frozen.trainable, thawed.trainable = False, True
    ids = keras.Input((2,), dtype="int64")
    model = keras.Model(ids, keras.ops.sum(frozen(ids) * thawed(ids), axis=(1, 2)))
    model.compile("sgd", "mse")
    fit(model, epochs=1)
    assert (frozen.table.steps, thawed.table.steps) == (0, 8)


def test_a_mask_reaches_the_layers_above(store):
    def build(layer):
        ids = keras.Input((2,), dtype="int64")
        return keras.Model(ids, head()(keras.layers.GlobalAveragePooling1D()(layer(ids))))

    layer = users(store, mask_zero=True)
    plain = twin_of(layer, mask_zero=True)
    models = build(layer), build(plain)
    for model in models:
        model.compile(keras.optimizers.SGD(LR), "mse")
    close(*map(fit, models))
    close(layer.table.pull(ALL), plain.get_weights()[0])


def test_a_sequential_model_without_an_input_keeps_all_64_bits(store):
    ids = np.array([[2**62 + 1], [2**62 + 2], [-1], [2**24 + 1]])
    model = keras.Sequential([users(store), keras.layers.Flatten(), head()])
    model.compile("adam", "mse")
    fit(model, (ids, np.ones(4)), epochs=1)
    assert store.table("users").contains(ids).all()


def test_a_subclassed_model_fits_on_ragged_and_sparse_ids(store):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            table = TableConfig(dim=DIM, name="t", optimizer=embank.SGD(lr=LR))
            self.rows = EmbeddingCollection(store, {name: FeatureConfig(table) for name in "ab"})
            self.head = head()

        def call(self, inputs):
            rows = self.rows(inputs, weights={"b": inputs["b_weights"]})
            return self.head(keras.ops.concatenate([rows["a"], rows["b"]], axis=1))

    sparse = (RAGGED + 1).to_sparse()
    inputs = {"a": RAGGED, "b": sparse, "b_weights": tf.cast(sparse, tf.float32)}
    model = Model()
    model.compile(keras.optimizers.SGD(0.1), "mse")
    data = tf.data.Dataset.from_tensor_slices((inputs, [1.0, 0.0, -1.0])).batch(2)
    losses = model.fit(data, epochs=10, shuffle=False, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 10
    assert (len(store.table("t")), store.table("t").steps) == (8, 20)


def test_the_example_of_the_manual_trains_its_table():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/keras.md").read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    assert names["store"].table("users").steps == 10


def test_embank_itself_imports_no_framework():
    loaded = run_python("import sys, embank; print(*sys.modules)").split()
    assert not {"tensorflow", "keras", "torch"} & set(loaded)


# Custom loops


@pytest.mark.parametrize("graph", ["step", "forward", "loop"])
def test_a_custom_loop_follows_plain_keras(store, graph):
    def train(model):
        optimizer = keras.optimizers.SGD(LR)
        optimizer.build(model.trainable_variables)
        forward = tf.function(model) if graph == "forward" else model

        def one_step(ids, targets):
            with tf.GradientTape(persistent=True) as tape:
                loss = tf.reduce_mean(tf.square(forward(ids) - targets))
            tape.gradient(loss, model.trainable_variables)  # Looked at, and never applied.
            gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_variables), 1)
            optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

        run = tf.function(one_step) if graph == "step" else one_step

        def all_steps():
            for batch in tf.data.Dataset.from_tensor_slices(examples()).batch(4):
                run(*batch)

        (tf.function(all_steps) if graph == "loop" else all_steps)()

    layer = users(store)
    plain = twin_of(layer)
    train(on_top(layer))
    train(on_top(plain))
    close(layer.table.pull(ALL), plain.get_weights()[0])
    assert layer.table.steps == 8


def anchor_gradients(layer, ids):
    with tf.GradientTape() as tape:
        loss = sum(tf.reduce_sum(layer(tf.constant([each]))) for each in ids)
    return tape.gradient(loss, layer.trainable_variables)


def test_only_the_gradients_that_are_applied_count(store):
    layer = users(store, initializer="zeros")
    first, _, third = (anchor_gradients(layer, [each]) for each in (1, 2, 3))
    optimizer = keras.optimizers.Adam()
    optimizer.apply([-2 * third[0]], layer.trainable_variables)
    optimizer.apply(first, layer.trainable_variables)
    close(layer.table.pull([1, 2, 3])[:, 0], [-LR, 0, 2 * LR])
    with pytest.raises(embank.InvalidArgumentError, match="'users': these gradients are gone"):
        optimizer.apply(first, layer.trainable_variables)
    assert layer.table.steps == 2


def test_gradients_are_kept_for_a_few_steps(store):
    layer = users(store)
    forgotten = anchor_gradients(layer, [1])
    for _ in range(9):
        step(layer, np.array([2]))
    with pytest.raises(embank.InvalidArgumentError, match="within 8 steps"):
        keras.optimizers.SGD().apply(forgotten, layer.trainable_variables)
    assert len(layer.table) == 1


def test_a_row_with_a_gradient_of_zero_is_still_updated(store):
    layer = users(store, optimizer=embank.SGD(lr=0.5, weight_decay=1.0), initializer="ones")
    step(layer, np.array([4]), by=0.0)
    close(layer.table.pull([4]), np.full((1, DIM), 0.5))


# Ids, bags and features


def as_kind(kind, ragged):
    return ragged.to_sparse() if kind == "sparse" else ragged


@pytest.mark.parametrize("kind", ["ragged", "sparse"])
@pytest.mark.parametrize("name", reference_cases("pooling"))
def test_pooling_matches_the_reference(store, name, kind):
    case = reference_cases("pooling")[name]
    layer = EmbeddingBag(store, "t", case["dim"], mode=case["combiner"], optimizer=embank.SGD(lr=1))
    layer.table.assign(case["table_ids"], case["table_rows"])
    inputs = [
        as_kind(kind, tf.RaggedTensor.from_row_splits(tf.constant(values, dtype), case["offsets"]))
        for values, dtype in ((case["ids"], tf.int64), (case["weights"], tf.float32))
        if values is not None
    ]
    close(step(layer, *inputs, by=np.float32(case["output_grad"])), case["expected"])
    close(case["table_rows"] - layer.table.pull(case["table_ids"]), case["expected_row_grads"])


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn"])
def test_learned_weights_get_their_gradient(store, mode):
    layer = EmbeddingBag(store, "t", DIM, mode=mode)
    weights = tf.Variable([0.5, 2.0, 1.0, 3.0, 0.25])
    with tf.GradientTape(persistent=True) as tape:
        weighted = RAGGED.with_values(weights * 1)
        ours = layer(RAGGED, weighted)
        theirs = tf.nn.safe_embedding_lookup_sparse(
            tf.constant(layer.table.pull(ALL)), RAGGED.to_sparse(), weighted.to_sparse(), mode
        )
    close(*(tf.convert_to_tensor(tape.gradient(each, weights)) for each in (ours, theirs)))


def test_every_layout_of_ids_gives_its_rows_eagerly_in_a_graph_and_symbolically(store):
    rows = users(store).table.pull(ALL)
    zeros, dense = np.zeros(DIM), np.array([[3, 1, 0], [0, 0, 0]])
    nested = tf.RaggedTensor.from_row_lengths(RAGGED, [1, 2])
    sums = np.array([rows[[3, 1, 3, 7]].sum(0), zeros, rows[5]])
    cut = np.array([rows[[3, 1]], [zeros, zeros], [rows[5], zeros]])
    holes = tf.SparseTensor([[1, 0, 2], [0, 1, 0]], tf.constant([4, 9], tf.int64), [2, 2, 3])
    filled = np.zeros((2, 2, 3, DIM))
    filled[1, 0, 2], filled[0, 1, 0] = rows[4], rows[9]
    pairs = tf.RaggedTensor.from_row_lengths(dense, [0, 2])
    cases = [
        ({}, dense, rows[dense]),
        ({}, dense[:0], rows[dense[:0]]),
        ({}, dense.astype("uint8"), rows[dense]),
        ({}, dense.astype("float32"), rows[dense]),
        ({}, RAGGED, tf.gather(rows, RAGGED)),
        ({}, holes, filled),
        ({}, tf.sparse.from_dense([0, 6]), np.array([zeros, rows[6]])),
        ({"padding_id": 0}, dense, rows[dense] * (dense != 0)[..., None]),
        ({"combiner": "sum"}, dense[0], rows[dense[0]]),
        ({"combiner": "sum"}, dense[:, :0], np.zeros((2, DIM))),
        ({"combiner": "sum"}, RAGGED.with_row_splits_dtype(tf.int32), sums),
        ({"combiner": "sum"}, nested, tf.RaggedTensor.from_row_lengths(sums, [1, 2])),
        ({"combiner": "sum"}, pairs, pairs.with_values(rows[dense].sum(1))),
        ({"combiner": "sum"}, holes, filled.sum(2)),
        ({"combiner": "mean", "mask_zero": True}, dense, [rows[[3, 1]].mean(0), zeros]),
        ({"max_sequence_length": 2}, RAGGED, cut),
        ({"max_sequence_length": 2}, RAGGED.to_sparse(), cut),
        ({"max_sequence_length": 2}, dense, rows[dense[:, :2]]),
        ({"max_sequence_length": 4}, dense, np.pad(rows[dense], [(0, 0), (0, 1), (0, 0)])),
    ]
    for options, ids, expected in cases:
        layer = users(store, **options)
        close(layer(ids), expected)
        close(tf.function(layer, autograph=False)(ids), expected)
        kind = {
            "ragged": isinstance(ids, tf.RaggedTensor),
            "sparse": isinstance(ids, tf.SparseTensor),
        }
        spec = layer(keras.Input(tuple(ids.shape)[1:], dtype="int64", **kind))
        assert spec.ragged == isinstance(expected, tf.RaggedTensor)
        assert tf.TensorShape(spec.shape).is_compatible_with(layer(ids).shape)


def test_uint64_ids_keep_their_bits(store):
    layer = users(store)
    close(layer(np.array([2**64 - 1], np.uint64)), layer.table.pull([-1]), 0)


def test_what_is_cut_or_padding_is_masked_and_never_trained(store):
    layer = users(store, max_sequence_length=3, padding_id=1)
    output = step(layer, RAGGED)
    assert output._keras_mask.numpy().tolist() == [[1, 0, 1], [0, 0, 0], [1, 0, 0]]
    assert ALL[layer.table.contains(ALL)].tolist() == [3, 5]
    ids = keras.Input((None,), dtype="int64", ragged=True)
    averaged = keras.Model(ids, keras.layers.GlobalAveragePooling1D()(layer(ids)))
    close(averaged(RAGGED)[::2], layer.table.pull([3, 5]))


def test_features_share_tables_in_one_pull_and_one_push(store, monkeypatch):
    shared = TableConfig(VOCABULARY, DIM, "zeros", combiner="sum")
    own = TableConfig(dim=2, initializer="zeros", optimizer=embank.SGD(lr=2.0))
    features = [FeatureConfig(shared), FeatureConfig(own, name="b"), FeatureConfig(shared, 2)]
    layer = EmbeddingCollection(store, features, embank.Adagrad(lr=LR), learning_rate=0.5)
    assert list(layer.tables) == store.tables() == ["table_0", "table_1"]
    pulls, pushes = (count_calls(monkeypatch, store, method) for method in ("pull", "_push"))
    outputs = step(layer, [RAGGED, np.array([2**40]), RAGGED.to_sparse()])
    assert [each.shape for each in outputs] == [(3, DIM), (1, 2), (3, 2, DIM)]
    assert (len(pulls), len(pushes), layer.tables["table_0"].steps) == (1, 1, 1)
    after = layer.tables["table_0"].retrieve([1, 3, 5, 7])
    close(after.slots["accumulator"][:, 0], np.square([2, 3, 2, 1]))
    close(after.rows, np.full((4, DIM), -0.5))
    close(layer.tables["table_1"].pull([2**40]), [[-2, -2]])
    by_name = layer({"feature_0": RAGGED, "b": ALL, "feature_2": RAGGED, "other": ALL})
    assert list(by_name) == ["feature_0", "b", "feature_2"]


# Saving


def test_a_model_is_saved_cloned_and_copied_without_its_rows(tmp_path):
    optimizer = keras.optimizers.SGD(LR)
    schedule = keras.optimizers.schedules.ExponentialDecay(LR, 1, 0.5)
    with embank.open(tmp_path / "data") as store:
        ids = keras.Input((2,), dtype="int64")
        table = TableConfig(dim=DIM, name="a/b", initializer="ones", learning_rate=schedule)
        parts = [
            keras.layers.GlobalAveragePooling1D()(users(store, mask_zero=True)(ids)),
            EmbeddingBag(store, "bag", DIM, mode="sqrtn", optimizer=optimizer)(ids),
            EmbeddingCollection(store, {"f": FeatureConfig(table, pooled=True)})({"f": ids})["f"],
        ]
        model = keras.Model(ids, head()(keras.layers.Concatenate()(parts)))
        model.compile(optimizer, "mse")
        fit(model, epochs=1)
        model.save(tmp_path / "model.keras")
        saved, version = store.checkpoint(full=True), store.version
        clone = keras.models.clone_model(model)
        clone.set_weights(model.get_weights())
        for same in clone, copy.deepcopy(model):
            close(same(examples()[0]), model(examples()[0]), 0)
        assert store.version == version
        optimizer.learning_rate = LR / 4
        expected = fit(model, epochs=1)

    with embank.open() as empty, pytest.raises(embank.NotFoundError, match="does not exist"):
        embank.keras.load_model(tmp_path / "model.keras", empty)
    with embank.open(restore=saved.path) as restored, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*initializer")
        loaded = embank.keras.load_model(tmp_path / "model.keras", restored)
        loaded.optimizer.learning_rate = LR / 4
        close(fit(loaded, epochs=1), expected)


def test_a_config_keeps_the_activity_regularizer(store):
    layer = Embedding.from_config(users(store, activity_regularizer="l2").get_config())
    rows = layer(ALL)
    close(layer.losses, [keras.regularizers.L2()(rows) / len(ALL)])


def test_an_imported_table_keeps_its_rows_and_takes_the_layers_options(tmp_path):
    np.save(tmp_path / "t.npy", np.ones((VOCABULARY, DIM), np.float32))
    embank.import_checkpoint("npy", tmp_path / "t.npy", tmp_path / "imported")
    with embank.open(restore=tmp_path / "imported") as store:
        layer = EmbeddingBag(store, "t", DIM, mode="sum", optimizer=embank.Adam())
        close(layer(ALL[None]), np.full((1, DIM), VOCABULARY))
        assert (layer.table.spec.combiner, layer.table.spec.optimizer) == ("sum", embank.Adam())


def test_a_saved_model_that_could_not_run_is_refused(store, tmp_path):
    model = on_top(users(store))
    model(examples()[0])
    with pytest.raises(ValueError, match="cannot hold embank's layers"):
        model.export(tmp_path / "exported", verbose=False)


def test_a_config_from_another_process_asks_for_the_store(store):
    config = {**users(store).get_config(), "store": "of another process"}
    with pytest.raises(embank.NotFoundError, match=r"embank\.keras\.load_model\(path, store\)"):
        Embedding.from_config(config)


# Errors


def test_an_error_in_fit_is_readable_and_can_be_caught_as_itself(store):
    model = on_top(users(store, vocabulary_size=VOCABULARY))
    model.compile("sgd", "mse")
    ids, targets = examples()
    with pytest.raises(tf.errors.OpError, match=r"InvalidArgumentError: table 'users'.*99"):
        model.train_on_batch(np.full_like(ids, 99), targets)
    before = model.get_weights()[-2]
    with (
        pytest.raises(embank.InvalidArgumentError, match=r"'users'.*NaN"),
        embank.keras.unwrap_errors(),
    ):
        model.train_on_batch(ids, targets * np.nan)
    close(model.get_weights()[-2], before, 0)
    model.train_on_batch(ids, targets)
    assert store.table("users").steps == 1


def test_a_push_is_based_on_its_own_pull(config_file):
    with embank.open(config=config_file("[training]\nmax_staleness = 0")) as store:
        layer = users(store)
        old = anchor_gradients(layer, [1])
        step(layer, np.array([2]))
        layer(np.array([3]))
        with pytest.raises(embank.StalePushError):
            keras.optimizers.SGD().apply(old, layer.trainable_variables)


def collection(store):
    return EmbeddingCollection(store, {"a": FeatureConfig(TableConfig(dim=2))})


def two_layers(first, second):
    ids = keras.Input((), dtype="int64")
    return keras.Model(ids, first(ids) + second(ids))


REFUSALS = {
    "must be a store": lambda store: Embedding(VOCABULARY, "t", DIM),
    "needs a dim": lambda store: TableConfig(10),
    "combiner must be": lambda store: EmbeddingBag(store, "t", DIM, mode="max"),
    "is not pooled": lambda store: users(store, combiner="sum", max_sequence_length=2),
    "max_sequence_length must be": lambda store: users(store, max_sequence_length=-1),
    "padding_id must be": lambda store: users(store, padding_id=0.5),
    "learning_rate must be": lambda store: users(store, learning_rate="fast"),
    "not <Variable": lambda store: users(store, learning_rate=keras.Variable(0.1)),
    "by this RMSprop": lambda store: users(store, optimizer=keras.optimizers.RMSprop()),
    "from GlorotUniform": lambda store: users(
        store, initializer=keras.initializers.GlorotUniform()
    ),
    "two TableConfigs": lambda store: EmbeddingCollection(
        store, [FeatureConfig(TableConfig(dim=2, name=name)) for name in (None, "table_0")]
    ),
    "two features": lambda store: EmbeddingCollection(
        store, [FeatureConfig(TableConfig(dim=2), name="a")] * 2
    ),
    "no ids for the features": lambda store: collection(store)({"b": ALL}),
    "an entry for each": lambda store: collection(store)([ALL, ALL]),
    "weights for": lambda store: collection(store)({"a": RAGGED}, weights={"b": RAGGED}),
    "hash_ids": lambda store: users(store)(tf.constant(["a"])),
    "1.5 is not": lambda store: users(store)(np.float32([1.5])),
    "below 16777216": lambda store: users(store)(np.float32([2**24 + 1])),
    "below 2048": lambda store: users(store)(np.float16([2049])),
    "ids that are pooled": lambda store: users(store)(ALL, np.float32(ALL)),
    "ragged ids need ragged": lambda store: users(store, combiner="sum")(RAGGED, np.ones(5)),
    "laid out like": lambda store: users(store, combiner="sum")(RAGGED, RAGGED[::-1]),
    "embeddings_regularizer cannot": lambda store: users(store, embeddings_regularizer="l2"),
    "2 columns": lambda store: users(store, weights=[np.ones((4, 2))]),
    "different stores": lambda store: step(two_layers(users(store), users(embank.open())), ALL),
    "the rates": lambda store: step(
        two_layers(*(users(store, learning_rate=rate) for rate in (1, 2))), ALL
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_mistake_is_refused_by_name(store, message):
    with pytest.raises(embank.InvalidArgumentError, match=message):
        REFUSALS[message](store)
    assert all(store.table(name).steps == 0 for name in store.tables())

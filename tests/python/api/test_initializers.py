"""The rows of ids that were never trained."""

import numpy as np
import pytest

import embank
from checks import INT64_MAX, INT64_MIN, assert_same_bits, contents, floats

IDS = np.arange(-2000, 2000)
DIM = 64
# The deviation of a unit normal that is cut at 2 and not rescaled.
TRUNCATED_STD = 0.8796257
RANDOM = [embank.Uniform(), embank.Normal(), embank.TruncatedNormal(0, 1)]


def sample(store, initializer, name="t", dim=DIM, **options):
    return store.create_table(name, dim, initializer=initializer, **options).pull(IDS)


def assert_moments(values, mean, std):
    values = np.float64(values)
    assert abs(values.mean() - mean) < 5 * std / np.sqrt(values.size)
    assert values.std() == pytest.approx(std, rel=5 / np.sqrt(2 * values.size))


def correlation(a, b):
    return abs(np.corrcoef(a.ravel(), b.ravel())[0, 1])


@pytest.mark.parametrize(
    ("initializer", "value"),
    [
        (embank.Zeros(), 0),
        (embank.Ones(), 1),
        (embank.Constant(-0.3), -0.3),
        ("zeros", 0),
        ("ones", 1),
    ],
)
def test_constants(shared_store, initializer, value):
    got = sample(shared_store, initializer, dim=5)
    assert_same_bits(got, np.full((len(IDS), 5), value, np.float32))


@pytest.mark.parametrize(
    ("initializer", "low", "high"),
    [(embank.Uniform(), -0.05, 0.05), ("uniform", -0.05, 0.05), (embank.Uniform(2, 5), 2, 5)],
)
def test_uniform(shared_store, initializer, low, high):
    values = sample(shared_store, initializer)
    assert floats(low) <= values.min() < values.max() <= floats(high)
    assert_moments(values, (low + high) / 2, (high - low) / np.sqrt(12))
    counts, _ = np.histogram(values, 20, (low, high))
    np.testing.assert_allclose(counts, values.size / 20, rtol=0.05)


@pytest.mark.parametrize(
    ("initializer", "mean", "std"),
    [(embank.Normal(), 0, 0.05), ("normal", 0, 0.05), (embank.Normal(3, 2), 3, 2)],
)
def test_normal(shared_store, initializer, mean, std):
    values = sample(shared_store, initializer)
    assert_moments(values, mean, std)
    distance = np.abs(values - mean) / std
    for deviations, share in (1, 0.31731), (2, 0.04550), (3, 0.00270):
        assert abs(np.mean(distance > deviations) - share) < 5 * np.sqrt(share / values.size)
    assert 4 < distance.max() < 7


@pytest.mark.parametrize(
    ("initializer", "dim", "mean", "std"),
    [(embank.TruncatedNormal(1, 0.5), 64, 1, 0.5), (None, 64, 0, 1 / 8), (None, 25, 0, 1 / 5)],
)
def test_truncated_normal_and_the_default(shared_store, initializer, dim, mean, std):
    values = sample(shared_store, initializer, dim=dim)
    assert_moments(values, mean, std * TRUNCATED_STD)
    distance = np.abs(np.float64(values) - mean) / std
    assert 1.99 < distance.max() <= 2 + 1e-6
    assert np.mean(distance > 1.999) < 0.001, "values are piled up at the bounds"


@pytest.mark.parametrize("initializer", RANDOM, ids=repr)
def test_ids_columns_and_seeds_are_independent(shared_store, initializer):
    values = sample(shared_store, initializer, seed=0)
    next_seed = sample(shared_store, initializer, "next", seed=1)
    high_bits = shared_store.table("t").pull(IDS + 2**32)
    for a, b in [
        (values[1:], values[:-1]),
        (values[:, 1:], values[:, :-1]),
        (values[1:, :-1], values[:-1, 1:]),
        (values[1:] ** 2, values[:-1] ** 2),
        (values[:, 1:] ** 2, values[:, :-1] ** 2),
        (values, high_bits),
        (values, next_seed),
        (values[1:], next_seed[:-1]),
    ]:
        assert correlation(a, b) < 0.012
    assert len(np.unique(values, axis=0)) == len(IDS)


@pytest.mark.parametrize("initializer", RANDOM, ids=repr)
@pytest.mark.parametrize("dim", [1, 13, 16_384])
def test_a_row_depends_on_seed_and_id_alone(shared_store, initializer, dim):
    ids = np.array([0, -1, -2, INT64_MIN, INT64_MAX, 7, 8])
    a = shared_store.create_table("a", dim, initializer=initializer, seed=5, shards=1)
    b = shared_store.create_table("b", dim, initializer=initializer, seed=5, shards=7)
    expected = a.pull(ids)
    assert_same_bits(b.pull(ids[::-1])[::-1], expected)
    assert_same_bits(np.concatenate([b.pull([id_]) for id_ in ids.tolist()]), expected)
    assert_same_bits(b.retrieve(ids).rows, expected)
    b.push(ids, np.zeros_like(expected))
    assert_same_bits(b.pull(ids), expected)


def test_the_seed_defaults_to_a_hash_of_the_name(new_store):
    first, second = new_store(), new_store()
    users, items = sample(first, None, "users"), sample(first, None, "items")
    assert correlation(users, items) < 0.012
    assert_same_bits(sample(second, None, "items"), items)
    second.drop_table("items")
    assert_same_bits(sample(second, None, "items"), items)


def test_seeds_use_all_64_bits(shared_store):
    seeds = [0, 1, 2**32, 2**63, 2**64 - 1]
    tables = [shared_store.create_table(str(seed), 4, seed=seed) for seed in seeds]
    assert len({table.pull([1]).tobytes() for table in tables}) == len(seeds)


def test_rows_are_lazy_and_stable(shared_store):
    layer_a = shared_store.create_table("layer_a", 32, initializer="uniform")
    layer_b = shared_store.create_table("layer_b", 16, initializer="normal")
    version = shared_store.version
    for table, dim in (layer_a, 32), (layer_b, 16):
        first, second = table.pull([1, 3, 9, 6]), table.pull([8, 9, 1, 0, 6])
        assert (first.shape, second.shape) == ((4, dim), (5, dim))
        assert_same_bits(first[[0, 2, 3]], second[[2, 1, 4]])
        assert contents(table) == {}
    assert shared_store.version == version


@pytest.mark.parametrize(
    "kind", [embank.Zeros, embank.Ones, embank.Uniform, embank.Normal, embank.TruncatedNormal]
)
def test_unknown_option_is_refused_by_name(kind):
    with pytest.raises(TypeError, match="dtpye"):
        kind(dtpye="float32")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: "unifrom", "unifrom"),
        (lambda: embank.Uniform(1, -1), "low|high"),
        (lambda: embank.Normal(0, -1), "std"),
        (lambda: embank.TruncatedNormal(float("nan"), 1), "mean|finite"),
        (lambda: embank.Constant(float("inf")), "value|finite"),
    ],
)
def test_senseless_initializer_is_refused(shared_store, make, cause):
    with pytest.raises(embank.InvalidArgumentError, match=cause):
        shared_store.create_table("t", 2, initializer=make())
    assert shared_store.tables() == []

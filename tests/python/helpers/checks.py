"""Tables with predictable contents, and ways to compare what stores hold."""

import contextlib
import time

import numpy as np
import pytest

import embank

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
DTYPES = ["float32", "float16", "bfloat16"]

# One of each update rule, with every slot that it can have.
OPTIMIZERS = {
    "sgd": embank.SGD(lr=0.1),
    "momentum": embank.SGD(lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adagrad": embank.Adagrad(lr=0.1),
    "rowwise_adagrad": embank.RowwiseAdagrad(lr=0.1),
    "adam": embank.Adam(lr=0.1, amsgrad=True, weight_decay=0.01),
    "ftrl": embank.Ftrl(lr=0.1, l1=0.01, l2=0.1),
}

# Seconds that a call may take beyond its deadline on a busy machine.
SLACK = 10


def exact_table(store, name="t", dim=2, **options):
    """A table whose rows are minus the sum of their gradients.

    With small whole numbers that is exact, so one lost or doubled update shows under ==.
    """
    return store.create_table(
        name, dim, optimizer=embank.SGD(lr=1.0), initializer=embank.Zeros(), **options
    )


def ones(*shape):
    return np.ones(shape, np.float32)


def floats(values):
    return np.array(values, np.float32)


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(got, expected):
    """|got - expected| <= 1e-5 * (1 + |expected|), the tolerance of the reference cases."""
    assert np.shape(got) == np.shape(expected)
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5, equal_nan=False)


def assert_same_bits(got, expected):
    assert got.dtype == expected.dtype == np.float32
    assert got.shape == expected.shape
    if got.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(got.view(np.uint32), expected.view(np.uint32))


def scanned_ids(table, **options):
    return [int(id_) for part in table.scan(**options) for id_ in part.ids]


def devices_of(table):
    """Where each of its shards is."""
    return [shard["device"] for shard in table.store.status()["tables"][table.name]["shards"]]


def contents(table):
    """{id: (row, slots)} as bytes, for all that a scan gives."""
    found = {}
    for part in table.scan():
        for i, id_ in enumerate(part.ids.tolist()):
            assert id_ not in found
            slots = {name: values[i].tobytes() for name, values in part.slots.items()}
            found[id_] = (part.rows[i].tobytes(), slots)
    assert len(found) == len(table)
    return found


def state(store):
    """All that a store holds, in a form that == compares bit for bit."""
    tables = {name: store.table(name) for name in store.tables()}
    try:
        dense = {name: (v.shape, v.tobytes()) for name, v in store.pull_dense().items()}
    except embank.NotFoundError:
        dense = None
    return {
        "version": store.version,
        "steps": {name: table.steps for name, table in tables.items()},
        "rows": {name: contents(table) for name, table in tables.items()},
        "dense": dense,
    }


@contextlib.contextmanager
def refused(store, error=embank.InvalidArgumentError, match=None):
    """The block must raise `error`, and leave the store as it was."""
    before = state(store)
    with pytest.raises(error, match=match) as caught:
        yield caught
    assert state(store) == before


@contextlib.contextmanager
def within(seconds):
    start = time.monotonic()
    yield
    assert time.monotonic() - start < seconds


def let_it_arrive():
    """Time for a call in flight to reach the node. If it is too short, a test is only weaker."""
    time.sleep(0.15)

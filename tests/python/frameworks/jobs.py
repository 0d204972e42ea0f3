"""Jobs that share a node, for the tests of resuming."""

import pytest

from checks import exact_table, ones


def train(store, *names):
    for name in names:
        exact_table(store, name).push([1], ones(1, 2))


def steps(store):
    return {name: store.table(name).steps for name in store.tables()}


@pytest.fixture(name="job")
def job_fixture(served, connect):
    """job(*names) is a new client of one node, which has created or found these tables."""
    served.open()

    def start(*names, **options):
        store = connect(served, **options)
        for name in names:
            exact_table(store, name)
        return store

    return start

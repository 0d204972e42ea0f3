"""An alter, or a load into a table, waits for a checkpoint that is slower than its timeout."""

import numpy as np
import pytest

import embank
from checks import exact_table, ones
from cluster import answered
from data_directory import PATIENCE, settings
from injected_faults import Fault, faults_fixture  # noqa: F401

DIM = 4096
ROWS = 1024


@pytest.mark.parametrize("rewrite", ["alter", "load"])
def test_a_rewrite_outwaits_a_slow_checkpoint(faults, new_cluster, connect, tmp_path, rewrite):
    with embank.open(tmp_path / "source") as source:
        exact_table(source, dim=DIM).assign([-1], ones(1, DIM))
        path = source.checkpoint().path
    cluster = new_cluster(1, settings(checkpoint={"dir": "shared"}), durable=True)
    store = connect(cluster.nodes[0], timeout=PATIENCE)
    exact_table(store, dim=DIM).assign(np.arange(ROWS), ones(ROWS, DIM))
    impatient = answered(lambda: connect(cluster.nodes[0], timeout=1.5))

    with faults.during(Fault.SLOW, cluster.folder / "shared", 100):
        checkpoint = store.checkpoint(wait=False)
        if rewrite == "alter":
            impatient.table("t").alter(optimizer=embank.Adam())
        else:
            impatient.load(path)

    table = store.table("t")
    assert (len(table), type(table.spec.optimizer)) == (
        (ROWS, embank.Adam) if rewrite == "alter" else (ROWS + 1, embank.SGD)
    )
    with store.at(checkpoint.result()) as view:
        assert (len(view.table("t")), type(view.table("t").spec.optimizer)) == (ROWS, embank.SGD)

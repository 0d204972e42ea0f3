"""The work for one table does not grow with the number of tables."""

import json

import pytest

from injected_faults import faults_fixture  # noqa: F401
from support import run_python

SCRIPT = """
    import json, pathlib, sys
    import embank
    from injected_faults import Faults

    folder, count = pathlib.Path(sys.argv[1]), int(sys.argv[2])
    names, faults, costs = [f"t{number}" for number in range(count)], Faults(), {}
    config = folder.with_suffix(".toml")
    config.write_text("".join(f"[tables.c{name}]\\ndim = 1\\n" for name in names))

    def measure(what, work):
        before = faults.allocated_bytes()
        result = work()
        costs[what] = (faults.allocated_bytes() - before) / count
        return result

    with measure("configure", lambda: embank.open(folder, config=config, shards=1)) as store:
        measure("create", lambda: [store.create_table(name, 1) for name in names])
        measure("look up", lambda: [store.table(name) for name in names])
        store.push({name: ([1], [[1]]) for name in names})
        checkpoint = measure("checkpoint", store.checkpoint)
        store.push({names[0]: ([1], [[1]])})
        measure("restore", lambda: store.restore(checkpoint))
    with measure("start", lambda: embank.open(folder, config=config)) as store:
        measure("drop", lambda: [store.drop_table(name) for name in names])
    print(json.dumps(costs))
"""


@pytest.mark.footprint
def test_eight_times_the_tables_take_eight_times_the_allocations(faults, tmp_path):
    few, many = (json.loads(run_python(SCRIPT, tmp_path / str(n), n)) for n in (50, 400))
    assert {what: many[what] / few[what] for what in few if many[what] > 1.2 * few[what]} == {}

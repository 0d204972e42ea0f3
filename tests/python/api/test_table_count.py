"""The work for one table does not grow with the number of tables, or of checkpoints."""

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


@pytest.mark.footprint
def test_a_checkpoint_does_not_parse_the_manifests_of_all_before_it(faults, tmp_path):
    script = """
        import json, random, sys
        import embank
        from injected_faults import Faults

        faults, costs, draw = Faults(), [], random.Random(0)
        with embank.open(sys.argv[1], durability="checkpoint", shards=1) as store:
            names = [store.create_table(f"t{number}", 1).name for number in range(20)]
            store.push({"t0": (range(100), [[1]] * 100)})  # So that increments follow.
            for _ in range(2000):  # Steps at uneven versions make a manifest long.
                store.push({name: ([1], [[1]]) for name in draw.sample(names, 10)})
            for _ in range(14):
                store.push({"t0": ([1], [[1]])})
                before = faults.allocated_bytes()
                store.checkpoint()
                costs.append(faults.allocated_bytes() - before)
        print(json.dumps(costs))
    """
    costs = json.loads(run_python(script, tmp_path))
    assert costs[-1] < 3 * costs[1], costs

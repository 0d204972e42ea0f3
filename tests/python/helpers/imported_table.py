"""A checkpoint as an import writes it, and what training on from it must give."""

import json

import numpy as np

import embank
from checks import contents, noise
from embank import _native

IDS = np.arange(0, 3000, 3)
ROWS = noise(0, len(IDS), 4)
WEIGHTS = noise(1, 3, 2)


def build(folder, ids=IDS, rows=ROWS, slots=None, steps=0, **spec):
    builder = _native.CheckpointBuilder(folder, 7)
    builder.begin_table("t", json.dumps({"dim": rows.shape[1], **spec}))
    builder.add_rows(ids, rows, list((slots or {}).items()))
    builder.end_table(steps)
    builder.set_dense([("w", WEIGHTS, None)])
    return builder.publish({"imported/kept": b"abc", "other": b"d"})


def train(table, first=0):
    for step in range(first, first + 3):
        table.push([3, 4, 2997], noise(step, 3, 4))
    return table


def expected(steps=1, slots=None, before=0, **options):
    """The same rows, in a table that was created as it is meant to be."""
    with embank.open() as store:
        table = store.create_table("t", 4, **options)
        table.assign(IDS, ROWS, slots, before)
        for round_ in range(steps):
            train(table, 3 * round_)
        return contents(table)

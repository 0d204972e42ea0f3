"""Writes a sample data directory of format 2: write_format_2_sample.py FOLDER.

Its checkpoints have tags, a save, an undo checkpoint, an altered table and a draft. Its log has an
alter, a rename, a publish, an adoption and a push with hyperparameters.
"""

import os
import sys

import embank
from embank._drafts import create_draft, publish
from embank._known_tables import Hyperparameters, Rate, adopt_optimizer, push_at_current_rates

store = embank.open(sys.argv[1], shards=2)
users = store.create_table("users", 2, optimizer=embank.SGD(1.0), initializer="zeros")
users.push([-1, 1], [[1, 2], [3, 4]])
store._checkpoint({"state": b"17"}, tag="día 1", purpose="save", tables=[("users", True)])
users.push([1], [[1, 1]])
store.restore()

users.alter(optimizer=embank.SGD(1.0, 0.5))
users.push([2], [[5, 6]])
draft = create_draft(store, "items", '{"dim": 1}')
draft.assign([7], [[1.5]])
store.checkpoint(tag="best")

draft.assign([8], [[2.5]])
publish(store, [(draft, "keep")])
users.alter(dtype="float16")
store.rename_table("users", "people")
adopt_optimizer(store, "items", embank.SGD(1.0, 0.5))
rates = {"items": Rate(0.5, Hyperparameters(momentum=0.25, nesterov=True, weight_decay=2))}
push_at_current_rates(store, {"items": ([8], [[3]])}, {}, lambda _: rates)
os._exit(0)  # As a crash would: closing the store would fold the log into a checkpoint.

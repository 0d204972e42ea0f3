"""Writes a sample data directory, for a new version of the format: write_sample.py FOLDER.

It holds a full checkpoint, an increment, an abandoned one, and a log with every kind of change.
"""

import os
import sys

import embank

store = embank.open(sys.argv[1], shards=2)
users = store.create_table("users", 2, optimizer=embank.SGD(1.0, 0.5), initializer="zeros")
gone = store.create_table("gone", 1, dtype="float16")
users.push([-1, 1, 2, *range(100, 110)], [[1, 2]] * 13)
gone.assign([0], [[1.5]])
store.checkpoint()
users.push([2**40], [[5, 6]])
users.remove([1])
increment = store.checkpoint({"position": b"17"})
users.remove([-1])
store.checkpoint()
store.restore(increment)

store.drop_table("gone")
store.create_table("late", 1, optimizer=embank.SGD(1.0), initializer="zeros", dtype="bfloat16")
store.init_dense({"w": [[1.0], [2.0]]}, optimizer=embank.SGD(1.0))
store.assign_dense({"bias": 3.0})
users.assign([3], [[7, 8]], {"momentum": [[0.5, 0.25]]}, steps=40)
users.remove([2])
store.push(
    {"users": ([-1], [[0.5, 1]]), "late": ([9], [[2]])},
    dense={"w": ([1], [[1]]), "bias": 0.5},
    lr={"users": 0.25},
)
store.push(dense={"w": [[0.5], [0]]})
os._exit(0)  # As a crash would: closing the store would fold the log into a checkpoint.

"""Writes a sample of a table with retention: write_retention_sample.py FOLDER.

Its checkpoint has last steps, counts and rewound steps, and its log a push with counts.
"""

import os
import sys

import embank

store = embank.open(sys.argv[1], shards=2)
rules = {"admit_after": 3, "ttl_steps": 2, "max_rows": 2048}
table = store.create_table("t", 2, optimizer=embank.SGD(1.0), initializer="zeros", **rules)
table.push([1, 1, 1, 2, 2], [[1, 1]] * 5)
table.assign([], [], steps=0)
store.checkpoint()
table.push([3, 3, 4], [[1, 1]] * 3)
table.assign([5], [[7, 7]])
os._exit(0)  # As a crash would: closing the store would fold the log into a checkpoint.

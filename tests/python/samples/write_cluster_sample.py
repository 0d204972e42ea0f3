"""Writes the files of a sample cluster, for a new version of the format.

    PYTHONPATH=tests/python/helpers python write_cluster_sample.py FOLDER

Two nodes leave a checkpoint, and logs with the changes after it.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import embank
from cluster import Cluster

IDS = list(range(8))
NAMES = [f"w{n}" for n in range(6)]

with tempfile.TemporaryDirectory() as scratch:
    cluster = Cluster(Path(scratch), 2, durable=True).start()
    store = embank.connect(cluster.address)
    users = store.create_table("users", 2, optimizer=embank.SGD(1.0, 0.5), initializer="zeros")
    store.init_dense({name: [n] for n, name in enumerate(NAMES)}, optimizer=embank.SGD(1.0))
    users.push(IDS, [[id_, 1] for id_ in IDS])
    store.checkpoint({"position": b"17"})

    store.create_table("late", 1, optimizer=embank.SGD(1.0), initializer="zeros", dtype="bfloat16")
    store.push(
        {"users": (IDS, [[0, 1]] * 8), "late": (IDS, [[id_] for id_ in IDS])},
        dense={name: [0.5] for name in NAMES},
    )
    users.assign([0], [[7, 8]], {"momentum": [[0.5, 0.25]]}, steps=40)
    users.remove([1])
    store.assign_dense({"bias": 3.0})
    store.pull({"users": IDS})  # Both nodes have then heard of the last change.
    cluster.kill()
    shutil.copytree(scratch, sys.argv[1], ignore=shutil.ignore_patterns("*.toml", "*.stderr"))

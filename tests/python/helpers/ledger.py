"""Pushes that each leave their own mark, so that a store can be held against its clients' notes.

As a script, it is a trainer with an embedded store, and prints its notes until it is killed.
"""

import itertools
import os
import sys
import threading

import numpy as np

import embank

BALLAST = 20_000  # Rows, so that a checkpoint or a recovery lasts long enough to be hit.
PER_PUSH = 100
_ONES = np.ones((PER_PUSH, 16), np.float32)


def prepare(store):
    options = {"optimizer": embank.SGD(lr=1.0), "initializer": embank.Zeros()}
    store.create_table("marks", 1, **options)
    ballast = store.create_table("ballast", 16, **options)
    if len(ballast) == 0:
        ballast.assign(np.arange(BALLAST), np.zeros((BALLAST, 16)))
    store.init_dense({"count": 0.0}, optimizer=options["optimizer"])


def _ballast_ids(marks):
    return (np.asarray(marks, np.int64)[..., None] * 37 + 199 * np.arange(PER_PUSH)) % BALLAST


def marks_of(worker):
    return itertools.count(worker << 24)


def push(store, mark, wait=True):
    tables = {"marks": ([mark], [[-1.0]]), "ballast": (_ballast_ids(mark), -_ONES)}
    return store.push(tables, dense={"count": -1.0}, wait=wait)


def applied(store):
    """The marks in the store. Each must have been applied once, and to everything."""
    pages = list(store.table("marks").scan())
    marks = [mark for page in pages for mark in page.ids.tolist()]
    assert all((page.rows == 1).all() for page in pages), "a push was applied twice"
    assert store.pull_dense()["count"] == store.table("marks").steps == len(marks)
    expected = np.bincount(_ballast_ids(marks).ravel(), minlength=BALLAST)
    assert (store.table("ballast").pull(np.arange(BALLAST)) == expected[:, None]).all()
    return set(marks)


def _note(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())  # A kill cannot tear a single write.


def _work(store, worker):
    for mark in marks_of(worker):
        _note("sent", mark)
        _note("pushed", mark, push(store, mark))


def main(config, first_worker, checkpoints):
    threading.excepthook = lambda failure: (_note("failed", failure.exc_value), os._exit(1))
    _note("opening")
    store = embank.open(config=config)
    _note("opened", store.version)
    for worker in range(int(first_worker), int(first_worker) + 3):
        threading.Thread(target=_work, args=(store, worker)).start()
    for number in itertools.count() if checkpoints == "True" else ():
        _note("checkpoint", store.checkpoint(full=number % 2 == 0).version)
    threading.Event().wait()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The calls besides pull and push, each beside what a user would write instead.

docs/performance.md has the method.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import embank
from embank._bench import start_node

DIM = 64
SMALL = 16
LEAST_SECONDS = 0.01  # A quicker call is repeated for this long.


class Case(NamedTuple):
    name: str
    ours: Callable[[], object]
    instead: str
    theirs: Callable[[], object]
    reset: Callable[[], object] | None = None  # Runs before each call, off the clock.


class Setting(NamedTuple):
    rows: int
    folder: Path
    stack: contextlib.ExitStack

    def matrix(self) -> Any:
        return np.random.default_rng(0).random((self.rows, DIM), np.float32)

    def shuffled_ids(self) -> Any:
        return np.random.default_rng(1).permutation(self.rows)

    def checkpoint(self, matrix: Any) -> str:
        """Of one table with Adagrad's slots, whose ids came in no order, as in training."""
        with embank.open(self.folder / "data", durability="checkpoint") as store:
            table = store.create_table("t", DIM, optimizer=embank.Adagrad())
            for ids in np.array_split(self.shuffled_ids(), 16):
                table.assign(ids, matrix[ids])
            return store.checkpoint().path


def texts(setting: Setting) -> Iterator[Case]:
    pd, pa = import_module("pandas"), import_module("pyarrow")
    words = [f"user_{each * 7919}" for each in setting.shuffled_ids().tolist()]
    objects = np.array(words, object)
    forms = {
        "a list": words,
        "numpy objects": objects,
        "numpy U": np.array(words),
        "numpy StringDType": np.array(words, "T"),
        "Arrow": pa.array(words),
    }
    # Without `categorize`, pandas is quicker on distinct texts.
    plain = partial(pd.util.hash_array, categorize=False)
    for form, values in forms.items():
        yield Case(
            f"hash_ids, {form}",
            partial(embank.hash_ids, values),
            "pandas hash_array of objects",
            partial(plain, objects),
        )
    column = pd.Series(objects[setting.shuffled_ids() % 1000], dtype="category")
    theirs = partial(pd.util.hash_pandas_object, column, index=False)
    yield Case("hash_ids, categorical", partial(embank.hash_ids, column), "pandas", theirs)
    few = objects[:SMALL]
    yield Case(f"hash_ids, {SMALL}", partial(embank.hash_ids, few), "pandas", partial(plain, few))


def rows(setting: Setting) -> Iterator[Case]:
    """The peer is a matrix for the rows, one for Adagrad's slots, and a flag for each id."""
    store = setting.stack.enter_context(embank.open())
    table = store.create_table("t", DIM, optimizer=embank.Adagrad())
    matrix, slots, present = setting.matrix(), setting.matrix(), np.ones(setting.rows, bool)
    table.assign(np.arange(setting.rows), matrix)

    def assign(ids: Any, values: Any) -> None:
        matrix[ids], slots[ids], present[ids] = values, 0, True

    def waiting(change: Callable[..., int], ids: Any, *values: Any) -> None:
        change(ids, *values)
        table.contains(ids[:SMALL])  # A change is answered before it is applied.

    for count in (SMALL, setting.rows // 8):
        ids, values = setting.shuffled_ids()[:count], matrix[:count].copy()
        known, listed = dict.fromkeys(range(setting.rows)), ids.tolist()
        yield Case(
            f"assign, {count:,}",
            partial(waiting, table.assign, ids, values),
            "numpy indexing",
            partial(assign, ids, values),
        )
        yield Case(
            f"retrieve, {count:,}",
            partial(table.retrieve, ids),
            "numpy take",
            partial(lambda ids: (matrix.take(ids, 0), slots.take(ids, 0)), ids),
        )
        yield Case(
            f"contains, {count:,}",
            partial(table.contains, ids),
            "a dict",
            partial(lambda ids, known: [each in known for each in ids], listed, known),
        )

    def refill() -> None:
        waiting(table.assign, ids, values)
        known.update(dict.fromkeys(listed))

    yield Case(
        f"remove, {len(ids):,}",
        partial(waiting, table.remove, ids),
        "a dict",
        lambda: [known.pop(each) for each in listed],
        refill,
    )
    refill()
    starts = range(0, setting.rows, 8192)
    yield Case(
        "scan",
        lambda: sum(map(len, table.scan())),
        "numpy copies",
        lambda: sum(len(both[i : i + 8192].copy()) for i in starts for both in (matrix, slots)),
    )


def dense(setting: Setting) -> Iterator[Case]:
    for count, size in ((4, 256), (20, setting.rows // 4)):
        store = setting.stack.enter_context(embank.open())
        weights = {f"w{i}": np.zeros(size, np.float32) for i in range(count)}
        grads = {name: np.ones(size, np.float32) for name in weights}
        store.init_dense(weights, embank.SGD(lr=0.01))

        def ours(store: Any = store, grads: Any = grads) -> None:
            store.push(dense=grads)
            store.pull_dense()

        def theirs(weights: Any = weights, grads: Any = grads) -> None:
            for name, grad in grads.items():
                weights[name] -= np.float32(0.01) * grad
                weights[name].copy()

        yield Case(f"dense push and pull, {count} x {size:,}", ours, "numpy SGD and copy", theirs)


def files(setting: Setting) -> Iterator[Case]:
    """An export reads its rows from a checkpoint. The peer has them in memory, and in order."""
    pa, pq = import_module("pyarrow"), import_module("pyarrow.parquet")
    safetensors = import_module("safetensors.numpy")
    matrix, ids, out = setting.matrix(), np.arange(setting.rows), setting.folder / "out"
    checkpoint = setting.checkpoint(matrix)

    def clear() -> None:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()

    def synced(write: Callable[[Path], object], name: str) -> None:
        write(out / name)
        with (out / name).open("rb") as file:
            os.fsync(file.fileno())

    def parquet(path: Path) -> None:
        lists = pa.FixedSizeListArray.from_arrays(matrix.reshape(-1), DIM)
        table = pa.table({"id": ids, "row": lists})
        pq.write_table(table, path, compression="none", use_dictionary=False)

    save = partial(safetensors.save_file, {"ids": ids, "rows": matrix})
    exports: list[tuple[str, dict[str, Any], str, Callable[[Path], object]]] = [
        ("npy", {}, "np.save", partial(np.save, arr=matrix)),
        ("safetensors", {"layout": "keyed"}, "save_file", save),
        ("parquet", {}, "write_table", parquet),
    ]
    for format, options, instead, write in exports:
        name = f"t.{format}"
        export = partial(embank.export_checkpoint, format, checkpoint, out / name, **options)
        yield Case(
            f"export, {format}{', with ids' if options else ''}",
            partial(export, slots=False, progress=False),
            f"{instead} and fsync",
            partial(synced, write, name),
            clear,
        )
    clear()

    saved = setting.folder / "t.npy"
    np.save(saved, matrix)
    store = setting.stack.enter_context(embank.open())
    load = partial(store.load, checkpoint, slots=False, replace=True)
    yield Case("store.load, rows", load, "np.load", partial(np.load, saved))
    yield Case(
        "a start from a checkpoint",
        lambda: embank.open(restore=checkpoint).close(),
        "np.load of rows and slots",
        lambda: (np.load(saved), np.load(saved)),
    )
    few = setting.shuffled_ids()[:: setting.rows // SMALL]

    def read_few() -> None:
        with embank.Checkpoint(checkpoint) as view:
            view.table("t").pull(few)

    mapped = partial(np.load, saved, mmap_mode="r")
    yield Case(
        f"open a checkpoint, pull {SMALL}", read_few, "np.load, mapped", lambda: mapped()[few]
    )


def starts(setting: Setting) -> Iterator[Case]:
    def python(*arguments: str) -> Callable[[], object]:
        command = [sys.executable, *arguments]
        return partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)

    numpy = python("-c", "import numpy")
    yield Case("import embank", python("-c", "import embank"), "import numpy", numpy)
    yield Case("embank --version", python("-m", "embank", "--version"), "import numpy", numpy)


def stock_client(setting: Setting) -> Iterator[Case]:
    capnp = import_module("capnp")
    address, _ = start_node(setting.stack, "--listen", "127.0.0.1:0")
    table = setting.stack.enter_context(embank.connect(address)).create_table("t", DIM)
    schema = setting.folder / "embank.capnp"
    schema.write_bytes(subprocess.check_output([sys.executable, "-m", "embank", "schema"]))
    loop = setting.stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
    events = contextlib.AsyncExitStack()

    held: dict[str, Any] = {}  # pycapnp's objects must go before its loop does.

    async def connect() -> None:
        await events.enter_async_context(capnp.kj_loop())
        events.callback(held.clear)
        host, _, port = address.rpartition(":")
        stream = await capnp.AsyncIoStream.create_connection(host=host, port=int(port))
        held["client"] = capnp.TwoPartyClient(stream)
        held["store"] = held["client"].bootstrap().cast_as(capnp.load(str(schema)).Store)

    async def step(ids: Any, grads: Any) -> None:
        part = {"table": "t", "ids": ids.tobytes()}
        pulled = await held["store"].pull(tables=[part])
        np.frombuffer(pulled.tables[0].rows, np.float32).reshape(len(ids), DIM)
        pushed = await held["store"].push(tables=[{**part, "values": grads.tobytes()}])
        assert pushed.status.error == "none"

    loop.run_until_complete(connect())
    setting.stack.callback(lambda: loop.run_until_complete(events.aclose()))
    for count in (SMALL, setting.rows // 64):
        ids, grads = setting.shuffled_ids()[:count], np.ones((count, DIM), np.float32)
        yield Case(
            f"pycapnp pull and push, {count:,}",
            partial(lambda *both: loop.run_until_complete(step(*both)), ids, grads),
            "embank's client",
            partial(lambda ids, grads: (table.pull(ids), table.push(ids, grads)), ids, grads),
        )


def keras_fit(setting: Setting) -> Iterator[Case]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    keras, tf, layers = map(import_module, ("keras", "tensorflow", "embank.keras"))
    store = setting.stack.enter_context(embank.open())
    steps = max(2, setting.rows // 4000)

    def epoch(layer: Any, height: int) -> Callable[[], object]:
        ids = keras.Input((), dtype="int64")
        model = keras.Model(ids, keras.layers.Dense(1)(layer(ids)))
        model.compile("adagrad", "mse")
        drawn = np.random.default_rng(0).integers(0, height, (steps, 32))
        data = tf.data.Dataset.from_tensor_slices((drawn, np.ones((steps, 32), np.float32)))
        return partial(model.fit, data.cache(), verbose=0, shuffle=False)

    for height in (1000, 100_000):
        yield Case(
            f"Keras fit, {height:,} rows of 16",
            epoch(layers.Embedding(store, f"t{height}", 16), height),
            "keras.layers.Embedding",
            epoch(keras.layers.Embedding(height, 16), height),
        )


SECTIONS = {
    each.__name__: each for each in (texts, rows, dense, files, starts, stock_client, keras_fit)
}


def seconds(call: Callable[[], object], reset: Callable[[], object] | None) -> float:
    if reset:
        reset()
    start = time.perf_counter()
    for count in itertools.count(1):
        call()
        if (elapsed := time.perf_counter() - start) >= LEAST_SECONDS or reset:
            return elapsed / count
    raise AssertionError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--tiny", action="store_true", help="small sizes, to see that it runs")
    options = parser.parse_args()
    height, rounds = (2000, 1) if options.tiny else (1_000_000, 5)
    print(f"{'':<40}{'ms':>9}  {'instead':<30}{'ms':>9}{'ratio':>8}")
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            for case in SECTIONS[name](Setting(height, Path(folder), stack)):
                # The first round warms up.
                _, *times = (
                    (seconds(case.ours, case.reset), seconds(case.theirs, case.reset))
                    for _ in range(1 + rounds)
                )
                ours, theirs = (1e3 * statistics.median(each) for each in zip(*times, strict=True))
                ratio = statistics.median(own / other for own, other in times)
                line = f"{case.name:<40}{ours:>9.3f}  {case.instead:<30}{theirs:>9.3f}{ratio:>8.2f}"
                print(line, flush=True)


if __name__ == "__main__":
    main()

"""`embank bench`, which runs the workloads of the manual's performance page on embank."""

import argparse
import contextlib
import ctypes
import importlib.util
import json
import math
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import embank
from embank._arrays import Ids
from embank._bench.workloads import (
    LARGE_LOOKUP,
    LAYERS,
    SMALL_LOOKUP,
    STEP,
    Batches,
    Trainer,
    Workload,
)
from embank._terminal import STOP_SIGNALS, complain, printable, unwind_on_signals

_FILL_BYTES = 8 << 20  # The most that one call assigns, so that other clients never wait long.
_LONGEST_TOKEN = 4096

_WORKS = "step", "lookup", "layers"

_Figures = dict[str, Any]

_SIZES = {
    "tables": (STEP.tables, "tables in a step"),
    "rows": (STEP.rows, "rows in each of them"),
    "dim": (STEP.dim, "numbers in a row"),
    "batch": (STEP.ids, "ids for each table in a step"),
    "lookup_rows": (LARGE_LOOKUP.rows, "rows in the table for lookups"),
    "lookup_ids": (LARGE_LOOKUP.ids, f"ids in a large lookup; a small one has {SMALL_LOOKUP.ids}"),
}

_DESCRIPTION = """\
Measure a training step and lookups. A step pulls a row for every id of every
table (Zipf ids), then pushes a gradient for every id, with Adagrad. A lookup
pulls uniform ids from one table. With PyTorch, "layers" is that step through a
converted model, beside the same model on torch.nn with sparse gradients.

With no ADDRESS it measures an embedded store, and nodes that it starts on
loopback, through shared memory and over TCP. The node for the layers keeps a
log, in a temporary folder. With an ADDRESS, it loads that store as a busy
trainer would, on tables of its own that it drops at the end. It refuses a store
in sync mode."""
_EXAMPLES = """\
examples:
  embank bench
  embank bench --tables 8 --dim 128 --json
  embank bench a.internal:7400 --token-file secret --ca-file ca.pem

Exit status: 0, 1 after an error, 2 for a wrong command line."""


class _BenchError(Exception):
    pass


class _Stores(NamedTuple):
    """The stores to measure, by their names in the output."""

    for_calls: dict[str, embank.Store]
    for_layers: dict[str, embank.Store]


def run(arguments: Sequence[str]) -> int:
    """Gives the exit status."""
    options = _parse(arguments)
    unwind_on_signals()
    results: list[_Figures] = []
    try:
        with contextlib.ExitStack() as stack:
            works = _chosen_works(options)
            stores = _stores(options, works, stack)
            for store in {**stores.for_calls, **stores.for_layers}.values():
                _check_store(store.status(), options)
            for result in _results(options, works, stores):
                if not options.json:
                    if not results:
                        _print_head(options, works, stores)
                    _print_line(result, options)
                results.append(result)
        if options.json:
            sizes = {name: getattr(options, name) for name in _SIZES}
            report = {"version": embank.__version__, "sizes": sizes, "results": results}
            print(json.dumps(report, indent=2), flush=True)
    except (embank.Error, _BenchError, MemoryError) as error:
        complain(str(error) or "out of memory")
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        return 128 + signal.SIGPIPE
    return 0


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A signal takes effect after the block."""
    caught: list[int] = []
    before = {one: signal.signal(one, lambda got, _: caught.append(got)) for one in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if caught:
        signal.raise_signal(caught[0])


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "embank bench",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("address", nargs="?", metavar="ADDRESS", help="HOST:PORT of any node")
    add("--only", choices=_WORKS, help="one workload (default: all)")
    add("--transport", choices=["auto", "tcp"], help="to ADDRESS, as for connect (default: auto)")
    for name, (default, meaning) in _SIZES.items():
        flag, text = "--" + name.replace("_", "-"), f"{meaning} (default: {default})"
        add(flag, type=positive, default=default, metavar="N", help=text)
    add("--seconds", type=_seconds, default=2, metavar="S", help="for each figure (default: 2)")
    add("--json", action="store_true", help="print JSON")
    add("--timeout", type=_seconds, default=30, metavar="S", help="for each call (default: 30)")
    add("--token-file", metavar="FILE", help="default: $EMBANK_TOKEN, or $EMBANK_TOKEN_FILE")
    add(
        "--ca-file",
        metavar="FILE",
        help="speak TLS, and trust these authorities; default: $EMBANK_CA_FILE",
    )
    options = parser.parse_args(arguments)
    if options.address is None and (options.token_file, options.ca_file) != (None, None):
        parser.error("--token-file and --ca-file need an ADDRESS")
    if options.address is None and options.transport is not None:
        parser.error("--transport needs an ADDRESS")
    return options


def positive(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 13 and int(text) > 0):
        raise argparse.ArgumentTypeError(
            f"{text!r} is no whole number above 0, of at most 12 digits"
        )
    return int(text)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is no number of seconds above 0")


def _read_token(path: str) -> str:
    try:
        with open(path, "rb") as file:
            token = file.read(_LONGEST_TOKEN + 1).decode("utf-8-sig").strip()
    except OSError as error:
        raise _BenchError(f"cannot use --token-file {path}: {error.strerror}") from None
    except UnicodeError:
        token = ""
    if not (0 < len(token) <= _LONGEST_TOKEN and token.isprintable()):
        raise _BenchError(f"cannot use --token-file {path}: it must hold one line of UTF-8 text")
    return token


def _memory_here() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _chosen_works(options: argparse.Namespace) -> list[str]:
    works = [work for work in _WORKS if options.only in (None, work)]
    # torch.nn holds the rows and Adagrad's sums in this process, wherever the store is.
    model_bytes = 8 * options.tables * options.rows * options.dim
    if "layers" not in works:
        return works
    if importlib.util.find_spec("torch") is None:
        problem = "PyTorch is not installed"
    elif model_bytes > _memory_here() / 2:
        problem = f"torch.nn would take {model_bytes / 2**30:,.0f} GiB here: lower --rows"
    else:
        return works
    if options.only:
        raise _BenchError(f"cannot measure the layers: {problem}")
    complain(f"the layers are left out: {problem}")
    return [work for work in works if work != "layers"]


def _stores(options: argparse.Namespace, works: list[str], stack: contextlib.ExitStack) -> _Stores:
    def connect(address: str, **more: Any) -> embank.Store:
        return stack.enter_context(embank.connect(address, timeout=options.timeout, **more))

    if options.address is not None:
        token = None if options.token_file is None else _read_token(options.token_file)
        transport = options.transport or "auto"
        store = connect(options.address, token=token, ca_file=options.ca_file, transport=transport)
        return _Stores({options.address: store}, {options.address: store})
    for name in "EMBANK_TOKEN", "EMBANK_TOKEN_FILE", "EMBANK_CA_FILE":
        os.environ.pop(name, None)  # They are for the user's nodes, not for these.
    listen = "--listen", "127.0.0.1:0"
    in_memory = None if works == ["layers"] else start_node(stack, *listen)[0]
    logging = None
    if "layers" in works:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="embank-bench-"))
        logging, _ = start_node(stack, *listen, "--data", folder)
    embedded = stack.enter_context(embank.open(timeout=options.timeout))

    def with_node(address: str | None, suffix: str) -> dict[str, embank.Store]:
        if address is None:
            return {}
        return {
            "embedded": embedded,
            f"same host{suffix}": connect(address),
            f"TCP{suffix}": connect(address, transport="tcp"),
        }

    return _Stores(with_node(in_memory, ""), with_node(logging, ", log"))


def start_node(stack: contextlib.ExitStack, *arguments: str) -> tuple[str, int]:
    """Runs `embank serve ARGUMENTS` until `stack` closes, and gives its address and process id.

    Ctrl-C does not reach the node, but it dies with this process.
    """
    prctl, set_parent_death_signal, parent = ctypes.CDLL(None).prctl, 1, os.getpid()

    def die_with_parent() -> None:
        prctl(set_parent_death_signal, signal.SIGKILL, 0, 0, 0)
        if os.getppid() != parent:  # It died before the signal was asked for.
            os._exit(1)

    binary = Path(embank.__file__).parent / "bin" / "embank"
    node = subprocess.Popen(
        [binary, "serve", *arguments, "--log-level", "error"],
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=die_with_parent,
    )
    stack.enter_context(node)
    stack.callback(node.kill)
    assert node.stdout is not None
    if not (line := node.stdout.readline()):
        raise _BenchError("the node did not start")
    return line.split()[-1], node.pid


def _check_store(status: dict[str, Any], options: argparse.Namespace) -> None:
    """Raises if the benchmark cannot run there, or would harm a job that does."""
    if status["follower"] is not None:
        raise _BenchError(
            f"{options.address} is a read-only follower, and bench must create tables"
        )
    if status["training"]["mode"] == "sync":
        raise _BenchError(
            f"{options.address} is in sync mode, where a push would join a training job's round:"
            " measure a store in async mode"
        )
    for node in status["nodes"]:
        if node["state"] != "up":
            raise _BenchError(f"node {node['name']!r} is {node['state']}: {node['problem']}")

    step = options.tables * options.rows, options.tables * options.batch
    sizes = {"step": step, "layers": step, "lookup": (options.lookup_rows, options.lookup_ids)}
    rows, ids = sizes.get(options.only) or map(max, *sizes.values())
    # A call holds its rows and gradients, and the client copies both.
    calls = 4 * ids * (4 * options.dim + 8)
    if calls > _memory_here():
        raise _BenchError(
            f"a call would take {calls / 2**30:,.0f} GiB here: lower --batch or --lookup-ids"
        )
    shards = sum(node["shards"] for node in status["nodes"])
    for node in filter(lambda node: node["memory"], status["nodes"]):
        needed = rows * (8 * options.dim + 36) * node["shards"] / shards
        free = node["memory"]["limit"] - node["memory"]["used"]
        # On a store that others use, their new rows must still fit.
        if needed > (allowed := free if options.address is None else free / 2):
            raise _BenchError(
                f"the tables would take {needed / 2**20:,.0f} MiB on node {node['name']!r},"
                f" which can spare {allowed / 2**20:,.0f}: lower --rows or --lookup-rows"
            )


@contextlib.contextmanager
def _own_prefix(store: embank.Store) -> Iterator[str]:
    """How the names of new tables must start, so that they are dropped after the block."""
    prefix = f"embank-bench-{secrets.token_hex(8)}-"
    try:
        yield prefix
    finally:
        with _uninterrupted():
            try:
                for name in _tables_with(prefix, store):
                    with contextlib.suppress(embank.NotFoundError):
                        store.drop_table(name)
            except embank.Error:
                complain(f"tables named {prefix}* may be left: remove them with store.drop_table")
                raise


def _tables_with(prefix: str, store: embank.Store) -> list[str]:
    return [name for name in store.tables() if name.startswith(prefix)]


@contextlib.contextmanager
def _own_tables(store: embank.Store, work: Workload) -> Iterator[list[str]]:
    """The names of new tables with the workload's rows. They are dropped after the block."""
    with _own_prefix(store) as prefix:
        names = [f"{prefix}{number}" for number in range(work.tables)]
        for name in names:
            with _uninterrupted():  # Otherwise the drop could overtake the creation.
                store.create_table(name, work.dim, optimizer=embank.Adagrad())
        work.fill(store, names, max(1, _FILL_BYTES // (4 * work.dim)))
        yield names


def _timed(
    work: Workload,
    batches: Batches,
    seconds: float,
    call: Callable[[Any], object],
    pull: Callable[[Ids], object] | None = None,
    prepare: Callable[[Ids], object] = lambda batch: batch,
) -> _Figures:
    """Times rounds of `call` on fresh batches. The first round only warms up.

    A push may return before it is applied, so a round of steps ends with a `pull`, which waits.
    """
    calls: list[float] = []
    rounds: list[float] = []
    spent = 0.0
    ids = work.tables * work.ids
    while not rounds or spent < seconds:
        drawn = batches.take(max(1, min(200, 1_000_000 // ids)))
        prepared = [prepare(batch) for batch in drawn]
        marks = [time.perf_counter()]
        for batch in prepared:
            call(batch)
            marks.append(time.perf_counter())
        if pull is not None:
            pull(work.probe(drawn[-1]))
        taken = time.perf_counter() - marks[0]
        if spent:
            calls += np.diff(marks).tolist()
            rounds.append(taken / len(drawn))
        spent += taken
    median = float(np.median(rounds))
    return {
        "work": work.title,
        "median_ms": median * 1e3,
        "p99_ms": float(np.percentile(calls, 99)) * 1e3,
        "ids_per_second": ids / median,
        "calls": len(calls),
    }


def _sized(work: Workload, options: argparse.Namespace) -> Workload:
    return replace(
        work, tables=options.tables, rows=options.rows, dim=options.dim, ids=options.batch
    )


def _step(store: embank.Store, options: argparse.Namespace) -> list[_Figures]:
    work = _sized(STEP, options)
    with _own_tables(store, work) as names:
        trainer, batches = Trainer(store, names, work), Batches(work, same_hot_ids=True)
        return [_timed(work, batches, options.seconds, trainer.run, trainer.pull)]


def _lookups(store: embank.Store, options: argparse.Namespace) -> list[_Figures]:
    table = replace(LARGE_LOOKUP, rows=options.lookup_rows, dim=options.dim)
    figures = []
    with _own_tables(store, table) as (name,):
        for seed, ids in enumerate(dict.fromkeys((options.lookup_ids, SMALL_LOOKUP.ids))):
            work = replace(table, title=f"lookup of {ids:,}", ids=ids)
            pull = store.table(name).pull
            figures.append(_timed(work, Batches(work, seed), options.seconds, pull))
    return figures


def _layers(store: embank.Store | None, options: argparse.Namespace) -> _Figures:
    """With no store, the model stays on torch.nn."""
    from embank._bench.model import Model, ModelTrainer
    from embank.torch import convert

    work = _sized(LAYERS, options)
    model, pull = Model(work), None
    with contextlib.ExitStack() as stack:
        if store is not None:
            prefix = stack.enter_context(_own_prefix(store))
            with _uninterrupted():  # Otherwise the drop could overtake a creation.
                model = convert(model, store, prefix=prefix)
            pull = Trainer(store, _tables_with(prefix, store), work).pull
        trainer, batches = ModelTrainer(model, work), Batches(work, same_hot_ids=True)
        return _timed(work, batches, options.seconds, trainer.run, pull, trainer.inputs)


def _results(options: argparse.Namespace, works: list[str], stores: _Stores) -> Iterator[_Figures]:
    for where, store in stores.for_calls.items():
        for work, measure in ("step", _step), ("lookup", _lookups):
            for figures in measure(store, options) if work in works else ():
                yield {"store": where, "transport": store.transport, **figures}
    if "layers" in works:
        plain = _layers(None, options)
        yield {"store": "torch.nn", "transport": None, **plain}
        for where, store in stores.for_layers.items():
            figures = _layers(store, options)
            figures["speed_against_torch"] = plain["median_ms"] / figures["median_ms"]
            yield {"store": where, "transport": store.transport, **figures}


def _store_column(name: str, options: argparse.Namespace) -> str:
    return printable(name).ljust(max(len(printable(options.address or "")), len("same host, log")))


def _print_head(options: argparse.Namespace, works: list[str], stores: _Stores) -> None:
    step = f"{options.tables:,} tables of {options.rows:,} rows, {options.batch:,} ids for each"
    lines = {
        "step": step,
        "lookup": f"one table of {options.lookup_rows:,} rows",
        "layers": f"forward, backward and torch.optim.Adagrad on {step}",
    }
    print(f"embank {embank.__version__}, dim {options.dim}, float32")
    for work in works:
        print(f"{work}: {lines[work]}")
    if (store := stores.for_calls.get(options.address)) is not None:
        storage = store.status()["storage"]
        durability = storage["durability"] if storage else "in memory"
        print(f"transport: {store.transport}; durability: {durability}")
    columns = f"{'WORK':<20}{'MEDIAN MS':>10}{'P99 MS':>10}{'IDS/S':>14}"
    print(f"\n{_store_column('STORE', options)}  {columns}")


def _print_line(result: _Figures, options: argparse.Namespace) -> None:
    speed = result.get("speed_against_torch")
    print(
        f"{_store_column(result['store'], options)}  {result['work']:<20}"
        f"{result['median_ms']:>10.3f}{result['p99_ms']:>10.3f}{result['ids_per_second']:>14,.0f}"
        + (f"  {speed:.2f}x the speed of torch.nn" if speed else ""),
        flush=True,
    )

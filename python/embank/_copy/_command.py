"""`embank copy` with a URL at either end. node/cli/main.cpp has the same flags, and the help."""

import argparse
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from embank import _native
from embank._bench import positive
from embank._terminal import STOP_SIGNALS, complain
from embank.errors import Error, InvalidArgumentError

_LOG_EVERY_SECONDS = 10


class Terminal:
    """What node/copy/copy_command.h calls a CopyTerminal."""

    def __init__(self) -> None:
        self.stopped = False
        self._lock = threading.Lock()
        self._bar: tqdm | None = None
        self._logged_at: float | None = None

    def say(self, line: str) -> None:
        self.clear()
        print(line, flush=True)

    def warn(self, line: str) -> None:
        self.clear()
        complain(line)

    def show(self, done: int, total: int) -> None:
        with self._lock:
            if not sys.stderr.isatty():
                self._log(done, total)
                return
            if self._bar is None:
                self._bar = tqdm(unit="B", unit_scale=True, delay=1, leave=False)
            self._bar.total = total or None
            self._bar.update(done - self._bar.n)

    def _log(self, done: int, total: int) -> None:
        """An upload can take hours, and a job's log should show that it moves."""
        now = time.monotonic()
        if self._logged_at is None:
            self._logged_at = now
        if now - self._logged_at >= _LOG_EVERY_SECONDS:
            self._logged_at = now
            of_total = f" of {total / 2**20:,.1f} MiB ({done / total:.0%})" if total else ""
            complain(f"done {done / 2**20:,.1f} MiB{of_total}")

    def clear(self) -> None:
        with self._lock:
            if self._bar is not None:
                self._bar.close()
            self._bar = self._logged_at = None

    def is_stopped(self) -> bool:
        return self.stopped


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("embank copy", add_help=False, allow_abbrev=False)
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("dest", metavar="DEST")
    parser.add_argument("--watch", action="store_true")
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--keep", type=positive)
    parser.add_argument("--timeout", type=float)
    parser.add_argument("--token-file")
    parser.add_argument("--ca-file")
    return parser.parse_args(words)


def _end(text: str) -> object:
    """A path or an address as it is, and for a URL its files."""
    if not _native.is_url(text):
        return text
    if "://" not in text:
        raise InvalidArgumentError(f"{text!r} is no URL: it needs two slashes after the colon")
    try:
        import fsspec
        from fsspec.implementations.local import LocalFileSystem

        from embank._copy._objects import ObjectFiles
    except ImportError:
        raise InvalidArgumentError(
            "a URL needs fsspec: pip install 'embank[fsspec]', or 'embank[s3]' for s3://"
        ) from None
    try:
        fs, root = fsspec.url_to_fs(text, use_listings_cache=False)
    except Exception as error:  # Each of fsspec's back ends has errors of its own.
        raise InvalidArgumentError(f"cannot open {text.split('://')[0]}://: {error}") from None
    # A local folder has real renames, syncs and locks.
    return str(root) if type(fs) is LocalFileSystem else ObjectFiles(fs, root)


def run(words: list[str]) -> int:
    options, terminal = _parse(words), Terminal()

    def stop(number: int, _: object) -> None:
        if terminal.stopped:  # The second signal does not wait for a call that hangs.
            os._exit(128 + number)
        terminal.stopped = True

    for number in STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, stop)
    try:
        ends = _end(options.source), _end(options.dest)
        flags = options.watch, options.full, options.keep, options.timeout
        credentials = options.token_file, options.ca_file
        # Only the main thread runs signal handlers, so it must stay free.
        with ThreadPoolExecutor(1) as worker:
            worker.submit(_native.copy, *ends, terminal, *flags, *credentials).result()
    except Error as error:
        terminal.warn(str(error))
        return 1
    finally:
        terminal.clear()
    return 0

"""ledger_client.py ADDRESS WORKER WINDOW NOTES: pushes its marks until standard input closes.

It has WINDOW pushes in flight, and appends to the file NOTES all that it does and is told.
"""

import os
import select
import sys
import time

import embank
import ledger

TIMEOUT = 1
NO_ANSWER = (embank.UnavailableError, embank.TimeoutError)


class Client:
    def __init__(self, address, notes):
        self._notes = os.open(notes, os.O_WRONLY | os.O_APPEND)
        self._store = self._insist(lambda: embank.connect(address, timeout=TIMEOUT))

    def push_all(self, marks):
        sent = [(mark, self._send(mark)) for mark in marks]
        # Every error is read before the first is resolved, which may take long.
        errors = [future and self._timed(future.exception) for _, future in sent]
        for (mark, future), error in zip(sent, errors, strict=True):
            version = self._resolve(error) if error else future and future.result()
            self._note("pushed", mark, version) if version else self._note("refused", mark)
        if version:
            self._read_back(mark)

    def _send(self, mark):
        self._note("sent", mark)
        try:
            return self._timed(lambda: ledger.push(self._store, mark, wait=False))
        except (*NO_ANSWER, embank.RolledBackError) as error:
            self._resolve(error)  # It reports an earlier push. This one was not sent.

    def _resolve(self, error):
        try:
            if isinstance(error, NO_ANSWER):
                return self._insist(error.resolve)
            raise error
        except embank.RolledBackError as rollback:
            self._note("back", rollback.version)

    def _read_back(self, mark):
        try:
            rows = self._timed(lambda: self._store.pull({"marks": [mark]}))["marks"]
            assert rows == 1, f"the acknowledged push {mark} reads as {rows}"
        except (*NO_ANSWER, embank.RolledBackError) as error:
            self._resolve(error)

    def _insist(self, call):
        while True:
            try:
                return self._timed(call)
            except NO_ANSWER:
                time.sleep(0.01)

    def _timed(self, call):
        start = time.monotonic()
        try:
            return call()
        finally:
            self._note("call", start, time.monotonic())

    def _note(self, *words):
        os.write(self._notes, (" ".join(map(str, words)) + "\n").encode())


def main(address, worker, window, notes):
    client, marks = Client(address, notes), ledger.marks_of(int(worker))
    while not select.select([sys.stdin], [], [], 0.002)[0]:
        client.push_all([next(marks) for _ in range(int(window))])


if __name__ == "__main__":
    main(*sys.argv[1:])

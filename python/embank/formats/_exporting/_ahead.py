"""Lets an export read on one core while it writes on another."""

import functools
from collections.abc import Iterator
from typing import TypeVar

from embank._background import BackgroundFuture, BackgroundThread

_Item = TypeVar("_Item")


def made_ahead(items: Iterator[list[_Item]]) -> Iterator[list[_Item]]:
    """Yields the lists, while another thread makes the next one."""
    thread, item = BackgroundThread("embank-export"), next(items, None)
    while item is not None:
        coming = BackgroundFuture(functools.partial(next, items, None))
        thread.submit(coming.settle)
        try:
            yield item
        finally:
            coming.exception()  # The caller may go on to close what the thread reads.
        item = coming.result()
    thread.wind_down()

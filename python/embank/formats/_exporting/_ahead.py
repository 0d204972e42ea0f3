"""Lets an export read on one core while it writes on another."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")


def made_ahead(items: Iterator[list[_Item]]) -> Iterator[list[_Item]]:
    """Yields the lists, while another thread makes the next one."""
    item = next(items, None)
    with ThreadPoolExecutor(1, "embank-export") as thread:
        while item is not None:
            coming = thread.submit(next, items, None)
            yield item
            item = coming.result()

"""Finds the store or the checkpoint of a layer that is made from its config."""

import contextlib
import contextvars
import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import embank
from embank._layer_tables import Source, layer_source

# A clone or a copy finds the source of its original by a random key. A file holds no address, so
# loading one never connects anywhere.
_by_key: weakref.WeakValueDictionary[str, Source] = weakref.WeakValueDictionary()


@dataclass
class _Load:
    source: Source
    is_for_all: bool  # It also replaces the checkpoint that a layer was saved on.
    checkpoints: dict[str, Source] = field(default_factory=dict)  # By id, each opened once.
    at_end: list[Callable[[], None]] = field(default_factory=list)


_load: contextvars.ContextVar[_Load | None] = contextvars.ContextVar("load", default=None)


@contextlib.contextmanager
def loading_onto(
    store: Source, is_for_all: bool, checkpoints: Iterable[embank.Checkpoint]
) -> Iterator[None]:
    """The layers that are made from configs in this block find their tables in these."""
    load = _Load(layer_source(store), is_for_all)
    for given in *checkpoints, store:
        if isinstance(given, embank.Checkpoint):
            load.checkpoints[given.id] = given
    token = _load.set(load)
    try:
        yield
    finally:
        _load.reset(token)
    for action in load.at_end:
        action()


def after_loading(action: Callable[[], None]) -> bool:
    """Has `load_model` call `action` at its end. Gives False outside `load_model`."""
    if (load := _load.get()) is not None:
        load.at_end.append(action)
    return load is not None


def describe_source(source: Source) -> dict[str, Any]:
    key = next((key for key, each in list(_by_key.items()) if each is source), uuid.uuid4().hex)
    _by_key[key] = source
    if isinstance(source, embank.Checkpoint):
        return {"store": key, "checkpoint": {"id": source.id, "path": source.path}}
    return {"store": key}


def find_source(key: str, checkpoint: dict[str, str] | None) -> Source:
    """The arguments are what `describe_source` gave."""
    load = _load.get()
    if load is not None and (checkpoint is None or load.is_for_all):
        return load.source
    if load is not None and checkpoint is not None and checkpoint["id"] in load.checkpoints:
        return load.checkpoints[checkpoint["id"]]
    if (original := _by_key.get(key)) is not None:
        return original
    if checkpoint is None:
        raise embank.NotFoundError(
            "this model's tables are in a store: load it with embank.keras.load_model(path, store)"
        )
    view = _open(checkpoint["id"], checkpoint["path"], None if load is None else load.source)
    _by_key[key] = view = layer_source(view)
    return view


def _open(id: str, path: str, store: Source | None) -> Source:
    if isinstance(store, embank.Store):
        # A store without a directory refuses the question.
        with contextlib.suppress(embank.NotFoundError, embank.InvalidArgumentError):
            return store.at(id)
    if os.path.isdir(path) and (view := embank.Checkpoint(path)).id == id:
        return view
    raise embank.NotFoundError(
        f"a layer of this model reads the checkpoint {id}, which is no longer at {path}: give a "
        "copy of it, as in embank.keras.load_model(..., checkpoints=[embank.Checkpoint(copy)])"
    )

"""Loads a saved model onto a store."""

import contextlib
import contextvars
import functools
import inspect
import io
import json
import os
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras
from keras.src.saving.keras_saveable import KerasSaveable

import embank
from embank._drafts import create_draft, publish
from embank._job import as_force
from embank._layer_tables import Source
from embank.keras._converting.swapping import become
from embank.keras._layers.embedding import Embedding
from embank.keras._saving.files import read_config, reading, rows_in, unburying
from embank.keras._saving.sources import loading_onto
from embank.keras._weights.anchor import anchors_as_marks
from embank.keras._weights.restoring import Restoration, gathering

_Path = str | os.PathLike[str]
_WEIGHTS = "model.weights.h5"

# While `load_model` runs: the layers that it has converted again.
_converted: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("plain", default=None)


class _NotConvertedError(embank.InvalidArgumentError):
    """A plain layer was to load the weights of a converted one."""


def load_model(
    path: str | os.PathLike[str],
    store: Source,
    *,
    checkpoints: Iterable[embank.Checkpoint] = (),
    strict: bool = True,
    force: bool = False,
    **options: Any,
) -> Any:
    """`keras.saving.load_model`, for a model whose tables are in `store`, or in a checkpoint.

    The tables go back to the rows that `Checkpoints` kept with the file, and `force` is as there.
    With none kept, they must still hold the rows that they did. Unless `strict`, they are taken as
    they are.

    A layer that read a checkpoint reads the same one again, from among `checkpoints`, from `store`
    or from where it lay. A model that read just one checkpoint can also be loaded onto another.
    """
    force = as_force(force)
    config, keys = _read_config(path)
    is_for_all = isinstance(store, embank.Checkpoint) and len(keys) <= 1
    with contextlib.ExitStack() as undo:
        with loading_onto(store, is_for_all, checkpoints), gathering() as restoration:
            try:
                model = _load_compiled(path, config, options, restoration)
            except embank.NotFoundError:
                if not (strict and _create_missing_tables(path, store, undo)):
                    raise
                model = _load_compiled(path, config, options, restoration)
        if strict:
            restoration.apply(force)
        else:
            restoration.accept_tables()
        undo.pop_all()
    return model


def extend_embedding() -> None:
    """A user's layer that makes a `keras.layers.Embedding` makes one again when it is loaded."""
    load = keras.layers.Embedding.load_own_variables

    @functools.wraps(load)
    @reading()
    def load_or_convert(layer: Any, store: Any) -> None:
        if (config := read_config(store)) is None:
            load(layer, store)
            return
        if (converted := _converted.get()) is None:
            raise _NotConvertedError(
                f"the rows of layer {layer.name!r} are in a store. Convert the model before "
                "load_weights, or use embank.keras.load_model(path, store)"
            )
        converted.append(layer)
        become(layer, Embedding.from_config({**config, "name": layer.name}))
        layer.load_own_variables(store)

    keras.layers.Embedding.load_own_variables = load_or_convert


def extend_unpickling() -> None:
    """The same for `copy.deepcopy` and `pickle`, which save a model to memory and load it."""
    unpickle = KerasSaveable._unpickle_model.__func__

    @functools.wraps(unpickle)
    def unpickle_or_convert(kind: type, file: io.BytesIO) -> Any:
        with contextlib.suppress(_NotConvertedError), unburying():
            return unpickle(kind, file)
        with tempfile.TemporaryDirectory() as folder, gathering() as restoration:
            (path := Path(folder, "model.keras")).write_bytes(file.getvalue())
            model = _load_compiled(path, _read_config(path)[0], {"safe_mode": False}, restoration)
        restoration.apply()
        return model

    KerasSaveable._unpickle_model = classmethod(unpickle_or_convert)


def _load_compiled(
    path: _Path, config: dict[str, Any], options: dict[str, Any], restoration: Restoration
) -> Any:
    """A layer that is converted again has other weights than its optimizer was built for."""
    token = _converted.set(converted := list[Any]())
    is_compiled = options.get("compile", True) and config.get("compile_config")
    try:
        try:
            restoration.clear()
            model = _load(path, options)
            if not (converted and is_compiled):
                return model
        except ValueError:
            if not (converted and is_compiled):
                raise
        model = _load(path, {**options, "compile": False})
    finally:
        _converted.reset(token)
    with keras.saving.custom_object_scope(options.get("custom_objects") or {}):
        model.compile_from_config(config["compile_config"])
    restoration.clear()
    load_weights = inspect.unwrap(keras.saving.load_weights)  # Keras's, which changes no table.
    load_weights(model, Path(path, _WEIGHTS) if os.path.isdir(path) else path)
    return model


def _load(path: _Path, options: dict[str, Any]) -> Any:
    try:
        with unburying(), anchors_as_marks():
            return keras.saving.load_model(path, **options)
    except TypeError as wrapper:
        # Keras buries the cause under the config of each enclosing layer.
        cause: BaseException | None = wrapper
        while cause is not None and not isinstance(cause, embank.Error):
            cause = cause.__context__
        if cause is None:
            raise
        raise cause from None


def _create_missing_tables(path: _Path, store: Source, undo: contextlib.ExitStack) -> bool:
    """Makes empty tables for the rows that were kept with the file. Says whether it made any."""
    if isinstance(store, embank.Checkpoint) or not (file := _member(path, _WEIGHTS)).is_file():
        return False
    with file.open("rb") as weights:
        saved = rows_in(weights)
    notes = {} if saved is None else {k.partition(":")[2]: n for k, n in saved.tables.items()}
    missing = notes.keys() - store.tables()
    for name in sorted(missing):
        with create_draft(store, name, json.dumps(notes[name]["spec"])) as draft:
            publish(store, [(draft, "keep")])
        undo.callback(store.drop_table, name)
    return bool(missing)


def _member(path: _Path, name: str) -> Any:
    """A saved model is an archive or a folder."""
    return (zipfile.Path(path) if zipfile.is_zipfile(path) else Path(path)) / name


def _read_config(path: _Path) -> tuple[dict[str, Any], set[str]]:
    """A saved model's config, and its layers' sources: a checkpoint's id, or a store's key."""
    keys = set()

    def note(entry: dict[str, Any]) -> dict[str, Any]:
        if {"store", "tables", "features"} <= entry.keys():
            keys.add(entry["checkpoint"]["id"] if "checkpoint" in entry else entry["store"])
        return entry

    file = _member(path, "config.json")
    return json.loads(file.read_bytes(), object_hook=note) if file.is_file() else {}, keys

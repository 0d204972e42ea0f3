"""Knows which live layers `convert` and `from_pretrained` have put on a table."""

import dis
import sys
import threading
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

from embank._layer_tables import Source
from embank._pretrained.matrix import Pretrained


@dataclass(frozen=True)
class Variable:
    """Where a program puts the result of a call."""

    name: str
    scope: int | None  # The id of the globals, for a statement outside any function.
    value_id: int  # Of what it holds until then.


@dataclass(frozen=True)
class Reader:
    store: Source
    table: str
    checksum: int | None
    model: "weakref.ref[Any] | None"
    variable: Variable | None

    def is_replaced_in(self, variable: Variable | None) -> bool:
        """Whether the new model takes this one's place, as when a notebook's cell runs again."""
        if variable is None or self.model is None:
            return False
        if (model := self.model()) is not None and id(model) == variable.value_id:
            return True
        if self.variable is None or variable.scope is None:
            return False
        return (self.variable.name, self.variable.scope) == (variable.name, variable.scope)


class _Readers(threading.local):
    """A thread that converts a model of its own is another worker, and so knows only its own."""

    def __init__(self) -> None:
        self.by_layer: weakref.WeakKeyDictionary[Any, list[Reader]] = weakref.WeakKeyDictionary()
        self.converted = weakref.WeakKeyDictionary[Source, set[str]]()  # It outlives the layers.


_READERS = _Readers()


def note_reader(
    store: Source,
    source: Pretrained,
    layer: Any,
    model: Any = None,
    variable: Variable | None = None,
) -> None:
    """`model` is what `convert` returns, into `variable`. Neither it nor `layer` is kept alive."""
    reference = None if model is None else weakref.ref(model)
    reader = Reader(store, source.name, source.checksum, reference, variable)
    _READERS.by_layer.setdefault(layer, []).append(reader)
    if model is not None:
        _READERS.converted.setdefault(store, set()).add(source.name)


def was_converted_onto(store: Source, table: str) -> bool:
    return table in _READERS.converted.get(store, ())


def readers_of(store: Source, table: str) -> dict[Any, Reader]:
    items = ((layer, each) for layer, readers in _READERS.by_layer.items() for each in readers)
    return {layer: each for layer, each in items if each.store is store and each.table == table}


def forget_reader(layer: Any) -> None:
    _READERS.by_layer.pop(layer, None)


def result_variable(model: Any) -> Variable | None:
    """Where the result of the calling function goes, or else the global that holds `model`.

    This alone tells `model = convert(Net(), store)`, run twice, from a teacher and a student.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        following = (
            each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti
        )
        if (step := next(following, None)) is None or step.opname != "RETURN_VALUE":
            break
        frame = frame.f_back
    if frame is None or step is None:
        return None
    scope = id(frame.f_globals) if frame.f_code.co_name == "<module>" else None
    if step.opname in ("STORE_NAME", "STORE_GLOBAL", "STORE_FAST", "STORE_DEREF"):
        values = frame.f_globals if step.opname == "STORE_GLOBAL" else frame.f_locals
        return Variable(step.argval, scope, id(values.get(step.argval)))
    names = (name for name, value in list(frame.f_globals.items()) if value is model)
    name = next(names, None) if scope is not None else None
    return None if name is None else Variable(name, scope, id(None))

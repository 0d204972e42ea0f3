"""What a format's reader finds, before any row is read."""

import contextlib
import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from embank.formats._dtypes import FLOATS
from embank.formats._report import Report
from embank.formats._tensors import Tensor

_MAX_DIM = 16_384


@dataclass
class Layout:
    """The keys of the tensors that make a table. Without `ids`, row i has id i."""

    rows: str
    ids: str | None = None
    slots: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)  # For `create_table`, if known.
    steps: int = 0

    @property
    def keys(self) -> list[str]:
        return [*([] if self.ids is None else [self.ids]), self.rows, *self.slots.values()]


@dataclass
class Source:
    """Tensors by the key that they have in the format, and the guess of which are tables."""

    tensors: dict[str, Tensor]
    tables: dict[str, Layout] = field(default_factory=dict)
    layers: dict[str, Layout] = field(default_factory=dict)  # Other matrices, for --table.
    names: dict[str, str] = field(default_factory=dict)  # By key, if a name is not its key.
    state: set[str] = field(default_factory=set)  # Keys that are no parameters of the model.
    version: int | None = None
    details: dict[str, Any] = field(default_factory=dict)  # For an export to the same format.
    has_notes: bool = False

    def name_of(self, key: str) -> str:
        return self.names.get(key, key)


@dataclass(frozen=True)
class ImportRequest:
    """The arguments of `import_checkpoint`."""

    path: Path
    tables: Sequence[str] = ()
    dense: Sequence[str] = ()
    skip: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    ids: str | None = None
    columns: Sequence[str] = ()
    slots: bool = True
    dtype: str | None = None
    steps: int | None = None
    version: int | None = None
    fused: str | None = None
    report: Report = field(default_factory=Report, compare=False)
    skipped: list[str] = field(default_factory=list, compare=False)  # What the reader left out.
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack, compare=False)


def is_matrix(tensor: Tensor) -> bool:
    return len(tensor.shape) == 2 and tensor.dtype in FLOATS and 1 <= tensor.width <= _MAX_DIM


def matches(patterns: Iterable[str], *names: str) -> bool:
    return any(
        name == pattern or fnmatch.fnmatchcase(name, pattern)
        for pattern in patterns
        for name in names
    )

"""What a table remembers of the models that use it. It is kept as JSON, with the table."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from embank._base_store import BaseStore
from embank._checkpoint import Checkpoint
from embank._marks import identities_of, set_provenance
from embank.errors import InvalidArgumentError, UnauthorizedError

_Source = BaseStore | Checkpoint

_MOST_PADDINGS = 16  # The text has a limit.


@dataclass(frozen=True)
class Origin:
    """The matrix that a table was copied from."""

    model: str  # Its model's class. It is empty for `from_pretrained`.
    layout: int  # A checksum of the shapes of that model's other weights.
    rows: int
    frozen: bool
    checksum: int | None  # None if the matrix had no values, as on the meta device.
    moments: list[float]  # Of a sample: see `moments_of`.


@dataclass
class Provenance:
    origin: Origin | None = None
    # The ids that layers read as zeros. None stands for a layer that reads every row as it is.
    paddings: list[int | None] = field(default_factory=list)
    is_dense_import: bool = False  # It has taken over from the dense parameter of its name.

    def text(self) -> str:
        return json.dumps(dataclasses.asdict(self), ensure_ascii=False)

    @classmethod
    def from_text(cls, text: str) -> Provenance:
        """A table may have no text, or one that another program gave it."""
        try:
            fields = json.loads(text)
            origin = fields.pop("origin")
            return cls(origin and Origin(**origin), **fields)
        except (ValueError, KeyError, TypeError, AttributeError):
            return cls()


def provenances_of(source: _Source, names: Iterable[str]) -> dict[str, Provenance]:
    """A name that no table has is left out."""
    found = identities_of(source, names)
    return {name: Provenance.from_text(each.provenance) for name, each in found.items()}


def note_paddings(
    source: _Source,
    table: str,
    paddings: Collection[int | None],
    *,
    layer: object = None,
    now: bool = True,
) -> None:
    """Tells later exports which ids a layer reads as zeros, since their rows are never stored.

    That takes a version, which a mere reader must not. So unless `now`, it is left until this
    client trains or writes a checkpoint, if the `layer` still lives then.
    """
    if isinstance(source, Checkpoint):
        return
    if layer is not None:
        source._handle.paddings.setdefault(layer, {})[table] = set(paddings)
    if now:
        others = _paddings_of_layers(source).get(table, ()) if set(paddings) != {None} else ()
        _write(source, {table: {*paddings, *others}})


def write_paddings(store: BaseStore, only: str | None = None) -> None:
    """Tells the tables what `note_paddings` has left for later, or what a restore has undone."""
    paddings = _paddings_of_layers(store)
    if padded := {t: ids for t, ids in paddings.items() if ids != {None} and only in (None, t)}:
        _write(store, padded)


def _paddings_of_layers(store: BaseStore) -> dict[str, set[int | None]]:
    paddings: dict[str, set[int | None]] = {}
    by_layer = store._handle.paddings
    # These are copies, since another thread may be building a layer.
    for layer in filter(None, (reference() for reference in by_layer.keyrefs())):
        for table, ids in by_layer[layer].copy().items():
            paddings.setdefault(table, set()).update(ids)
    return paddings


def _write(store: BaseStore, paddings: dict[str, set[int | None]]) -> None:
    for table, known in provenances_of(store, paddings).items():
        merged = list(dict.fromkeys([*known.paddings, *paddings[table]]))[:_MOST_PADDINGS]
        if merged not in (known.paddings, [None]):
            known.paddings = merged
            with contextlib.suppress(InvalidArgumentError, UnauthorizedError):  # It may only read.
                set_provenance(store, table, known.text())

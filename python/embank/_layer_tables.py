"""How the layers of every framework get their tables, from a store or a checkpoint."""

from typing import Any, TypeAlias

from embank._arrays import Owner
from embank._base_store import BaseStore
from embank._checkpoint import Checkpoint
from embank._store import Store
from embank._table import Table
from embank.errors import InvalidArgumentError, NotFoundError

Source: TypeAlias = Store | Checkpoint

# Without these, the code that builds today's model can also read a checkpoint from before an alter.
_FOR_TRAINING = ("optimizer", "dtype", "admit_after", "max_pending", "ttl_steps", "max_rows")


def layer_source(given: Source) -> Source:
    """What a layer keeps of its first argument. A checkpoint stays open for as long as that."""
    if isinstance(given, Checkpoint):
        return given._view_for_layers()
    if not isinstance(given, Store):
        raise InvalidArgumentError(
            "the first argument must be a store, from embank.open or connect, or an "
            f"embank.Checkpoint, not {given!r}"
        )
    return given


def reader_of(source: Source) -> BaseStore:
    return source._reader if isinstance(source, Checkpoint) else source


def open_table(
    source: Source,
    name: str,
    dim: int,
    combiner: str | None,
    options: dict[str, Any],
    dtype: str | None = None,
) -> Table:
    """A layer's table, which a store creates if need be.

    `options` are what the user gave, where None stands for nothing. Only they are compared with a
    table that exists. `combiner` and `dtype` are what the layer would choose for a new table.
    """
    stated = {option: value for option, value in options.items() if value is not None}
    if isinstance(source, Checkpoint):
        compared = {option: stated[option] for option in stated if option not in _FOR_TRAINING}
        return source._reader.create_table(name, dim, **compared)
    if (table := _find(source, name)) is None:
        new: dict[str, Any] = {"combiner": combiner, "dtype": dtype, **stated}
        try:
            return source.create_table(name, dim, **new)
        except InvalidArgumentError:
            # Another process may just have created it, for a layer that chose differently.
            if (table := _find(source, name)) is None:
                raise
    spec = table.spec
    if not stated:
        # This asks for no change, so a client that may only read can do it.
        if spec.dim != dim:
            raise Owner(name).error(f"it exists with dim {spec.dim}, not {dim!r}")
        return table
    if spec.imported and "optimizer" in stated:
        # An import has only guessed the combiner, so the first trainer sets it, as for a new table.
        stated = {"combiner": combiner} | stated
    return source.create_table(name, dim, **stated)


def asks_for_change(source: Source, name: str, options: dict[str, Any]) -> bool:
    """Whether a layer creates its table or states any. Otherwise it just reads."""
    if isinstance(source, Checkpoint):
        return False
    is_stated = any(value is not None for option, value in options.items() if option != "dim")
    return is_stated or _find(source, name) is None


def _find(store: Store, name: str) -> Table | None:
    try:
        return store.table(name)
    except NotFoundError:
        return None

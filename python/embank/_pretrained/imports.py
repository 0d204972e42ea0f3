"""Finds a model's matrices among what an import brought in, under the keys of a `state_dict`."""

import contextlib
from collections.abc import Sequence

import numpy as np

from embank._checkpoint import Checkpoint
from embank._layer_tables import Source
from embank._pretrained.matrix import Pretrained
from embank.errors import InvalidArgumentError, NotFoundError, UnauthorizedError

_IDS_TO_PROBE = 1024


def adopt_imports(store: Source, sources: Sequence[Pretrained], has_prefix: bool) -> None:
    """Gives each source the name of its imported table, or the values of its dense parameter.

    The name stays the import's, so that this also works where nothing can be renamed, and so that
    an export has the keys of the model.
    """
    names = set(store.tables())
    unmatched = [each for each in sources if each.imported_as and not _adopt(store, each, names)]
    if not unmatched:
        return
    try:
        dense = dict(store.pull_dense() or {})
    except NotFoundError:
        dense = {}
    others = names - {each.name for each in sources}
    for source in unmatched:
        if key := next((key for key in source.imported_as if key in dense), None):
            if dense[key].shape != (source.rows, source.dim):
                shapes = f"the shape {dense[key].shape}, not {(source.rows, source.dim)}"
                raise source.error(f"the store's dense parameter {key!r} has {shapes}")
            source.name = source.name if source.name in names else key
            source.matrix, source.is_dense_import = dense[key], True
        elif not has_prefix:
            _check_no_near_miss(store, source, others)


def check_is_whole(store: Source, source: Pretrained) -> None:
    """Refuses an imported matrix with fewer rows than the model's: the rest would be random."""
    table = store.table(source.name)
    if not table.spec.imported or table.steps or not 0 < (count := len(table)) < source.rows:
        return
    if table.contains(np.arange(max(count - _IDS_TO_PROBE, 0), count)).all():
        raise source.error(
            f"it was imported with {count} rows, but the model has {source.rows}. To give the "
            "others initial rows, pass reuse=True"
        )


def give_vocabulary(store: Source, source: Pretrained) -> None:
    """An import cannot know that its table is a whole matrix, which `layer.weight` needs."""
    spec = store.table(source.name).spec
    if spec.imported and spec.vocabulary_size is None and not isinstance(store, Checkpoint):
        # The table serves as it is if it has further ids, or if this client may only read.
        with contextlib.suppress(InvalidArgumentError, UnauthorizedError):
            store.create_table(source.name, source.dim, vocabulary_size=source.vocabulary_size)


def _adopt(store: Source, source: Pretrained, names: set[str]) -> bool:
    """Whether a table has the source's rows."""
    imported = next((name for name in source.imported_as if name in names), None)
    own = store.table(source.name) if source.name in names else None
    if own is None or not (own.steps or len(own)):
        source.name = imported or source.name
        return imported is not None
    if imported is not None and not own.steps and store.table(imported).spec.imported:
        raise source.error(
            f"both it and the imported table {imported!r} have rows for this layer. Remove one "
            "with store.drop_table"
        )
    return True


def _check_no_near_miss(store: Source, source: Pretrained, others: set[str]) -> None:
    """The file may be of this model inside a wrapper, such as DDP's "module", or outside one."""
    key = source.imported_as[0]
    for name in sorted(others):
        if name.endswith(f".{key}") or key.endswith(f".{name}"):
            table = store.table(name)
            if table.spec.imported and (len(table), table.dim) == (source.rows, source.dim):
                raise source.error(
                    f"it would be new, although the imported table {name!r} seems to have its "
                    f"rows. To use those, call store.rename_table({name!r}, {key!r}). For a table "
                    "of its own, pass a prefix="
                )

"""Gives matrices their tables: finds those that exist, and fills the others in one change."""

import contextlib
from collections.abc import Sequence

from embank._checkpoint import Checkpoint
from embank._drafts import Draft, IfTaken, create_draft, publish
from embank._layer_tables import Source
from embank._pretrained import clashes
from embank._pretrained.clashes import Model
from embank._pretrained.imports import adopt_imports, check_is_whole, give_vocabulary
from embank._pretrained.matrix import Pretrained
from embank._pretrained.turns import Turns
from embank._provenance import Provenance, provenances_of
from embank._store import Store

_NO_MODEL = Model()


def copy_tables(
    store: Source,
    sources: Sequence[Pretrained],
    model: Model = _NO_MODEL,
    *,
    reuse: bool = False,
    leaves_to_first_rank: bool = False,
    in_use: Sequence[str] = (),
) -> None:
    """Fills the tables that are missing or empty. One with rows keeps them.

    Unless `reuse`, a table of another model is a `ConflictError`, and so is an empty one that is
    `in_use` by a layer. A checkpoint must have every table, except those of dense imports.
    """
    adopt_imports(store, sources, model.has_prefix)
    if isinstance(store, Checkpoint):
        sources = [source for source in sources if not source.is_dense_import]
    found, empty = _survey(store, sources, reuse)
    # As DDP does with dense parameters, all start from the weights of rank 0.
    if leaves_to_first_rank and isinstance(store, Store) and (empty or len(found) < len(sources)):
        Turns(store, [source.name for source in sources], empty).wait_for_first_rank()
        found, empty = _survey(store, sources, reuse)
    kept = [each for each in sources if each.name in found and each.name not in empty]
    origins = {each: found[each.name].origin for each in kept}
    new = [each for each in sources if each not in kept]
    for source in new:
        if source.name in empty:
            _check_can_fill(store, source, model, source.name in in_use)
        elif isinstance(store, Checkpoint):
            store.table(source.name)  # It raises.
        source.check_values()
    if not reuse:
        _check_for_clashes(store, kept, found, model, not leaves_to_first_rank)
    for source in sources:
        if source.name in found:
            if source.imported_as:
                give_vocabulary(store, source)
            source.check_fits(store)
            _check_can_tie(store, source)
    if new and isinstance(store, Store):
        _fill(store, new, empty, model)
        # Another process may have been quicker, and may have had another model.
        found = provenances_of(store, [source.name for source in new])
        for source in () if reuse else new:
            clashes.check_same_model(store, source, found[source.name].origin, model)
    if isinstance(store, Store) and not reuse:
        clashes.note_objections(store, origins, model)
    for source in kept:
        clashes.forget_replaced_readers(store, source, model)


def _survey(
    store: Source, sources: Sequence[Pretrained], reuse: bool
) -> tuple[dict[str, Provenance], set[str]]:
    """The tables that exist, and among them those that have yet to get a model's weights."""
    found = provenances_of(store, [source.name for source in sources])
    unknown = [s for s in sources if s.name in found and found[s.name].origin is None]
    empty = {s.name for s in unknown if s.has_values and not reuse and not len(store.table(s.name))}
    return found, empty


def _check_can_fill(store: Source, source: Pretrained, model: Model, is_in_use: bool) -> None:
    table = store.table(source.name)
    if isinstance(store, Checkpoint) or table.steps:
        raise clashes.clash(source, model, "it has no rows, so this model would read random ones")
    if is_in_use:
        raise clashes.clash(source, model, "a layer in this process reads its initial rows")
    source.take_limits_of(table.spec)


def _check_for_clashes(
    store: Source,
    sources: Sequence[Pretrained],
    found: dict[str, Provenance],
    model: Model,
    weights_count: bool,
) -> None:
    is_live = weights_count and isinstance(store, Store)
    is_untrained = is_live and not any(store.table(source.name).steps for source in sources)
    for source in sources:
        origin = found[source.name].origin
        if store.table(source.name).dim != source.dim:
            cause = f"it has dim {store.table(source.name).dim}, not {source.dim}"
            raise clashes.clash(source, model, cause, can_reuse=False)
        check_is_whole(store, source)
        clashes.check_same_model(store, source, origin, model)
        clashes.check_no_live_rival(store, source, origin, model)
        if is_untrained:
            clashes.check_same_start(store, source, origin, model)


def _check_can_tie(store: Source, source: Pretrained) -> None:
    if source.is_tied and store.table(source.name).spec.vocabulary_size != source.rows:
        raise source.error(
            f"its weight is tied to another module, which takes a vocabulary_size of "
            f"{source.rows}. Give the table one, with table.alter"
        )


def _fill(store: Store, sources: Sequence[Pretrained], empty: set[str], model: Model) -> None:
    turns = Turns(store, [source.name for source in sources], empty)
    with contextlib.ExitStack() as stack:
        drafts: dict[Pretrained, Draft] = {}
        for source in sources:
            if turns.is_published(source.name):
                continue
            draft = stack.enter_context(_draft_for(store, source, source.name in empty, model))
            # For a model with many small tables, asking about each would cost more than its copy.
            if (drafts and source.is_small()) or turns.wait_for_turn(source.name, draft.id):
                source.copy_into(draft)
                drafts[source] = draft
        published: list[tuple[Draft, IfTaken]] = [
            (draft, "merge" if each.name in empty and not len(store.table(each.name)) else "keep")
            for each, draft in drafts.items()
        ]
        if published:
            publish(store, published)
    for source in drafts:
        source.warn_of_evictions(store)


def _draft_for(store: Store, source: Pretrained, exists: bool, model: Model) -> Draft:
    spec = store._handle.client().spec(source.name) if exists else source.new_spec()
    origin = None if source.is_dense_import else model.origin_of(source)
    provenance = Provenance(origin, is_dense_import=source.is_dense_import)
    return create_draft(store, source.name, spec, provenance.text())

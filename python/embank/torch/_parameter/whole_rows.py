"""Reads and overwrites the rows of a handle's table, for uses of its weight as a matrix."""

import torch

import embank
from embank._job import pushed_tables
from embank.torch._inputs import table_error
from embank.torch._parameter.base import HandleBase
from embank.torch._ranks.group import is_embedded, world_size
from embank.torch._state.copies import before_overwrite

_PART_NUMBERS = 1 << 20
DENSE_ONLY = "A loop over the parameters can leave tables out with embank.torch.dense_parameters"


def read_rows(handle: HandleBase, ids: torch.Tensor) -> tuple[torch.Tensor, int]:
    handle.rows_view.check()
    pulled = handle.source.pull({handle.table: ids if ids.is_cuda else ids.numpy()})
    rows = torch.as_tensor(pulled[handle.table], device=ids.device)
    if handle.blank is not None:
        rows.masked_fill_((ids == handle.blank).unsqueeze(1), 0)
    return rows, pulled.version


def assign_rows(handle: HandleBase, rows: torch.Tensor, first: int = 0) -> None:
    """Sets the table's rows from `first` on, where they differ. As in torch, the slots stay."""
    count, changed = max(_PART_NUMBERS // rows.shape[1], 1), []
    for start in range(0, len(rows), count):
        part = rows[start : start + count].cpu()
        ids = torch.arange(first + start, first + start + len(part), device="cpu")
        if not part.isfinite().all():
            raise table_error(handle.table, "its weight cannot take a NaN or an infinity")
        changed.append(ids[(part != read_rows(handle, ids)[0].to(part.dtype)).any(1)])
    if any(map(len, changed)):
        table = _table_to_overwrite(handle)
        for ids in filter(len, changed):
            slots = table.retrieve(ids).slots
            table.assign(ids, rows[(ids - first).to(rows.device)].float().cpu(), slots)


def _table_to_overwrite(handle: HandleBase) -> embank.Table:
    store, name = handle.source, handle.table
    if isinstance(store, embank.Checkpoint):
        raise table_error(name, "its weight is in a checkpoint, and cannot be changed")
    use_as_matrix(handle)
    table = store.table(name)
    advice = f"Set the weight before convert, or set rows with table.assign. {DENSE_ONLY}"
    if world_size() > 1 and not is_embedded(store):
        raise table_error(name, f"all ranks share its weight, so each would change it. {advice}")
    if table.steps and not is_trained_by_job(store, name):
        raise table_error(name, f"this would overwrite rows that another run has trained. {advice}")
    before_overwrite(handle.rows_view)
    return table


def is_trained_by_job(store: embank.Store, table: str) -> bool:
    """Whether this client has pushed to the table, or has resumed from a save that had."""
    own = store._handle
    return bool(own.job.loaded.get(table)) or table in pushed_tables(own.client())


def use_as_matrix(handle: HandleBase) -> None:
    if any(each.training.was_matrix for each in handle.twins()):
        raise table_error(
            handle.table,
            "two layers on it each have a parameter, so its weight would be changed or regularised "
            f"twice. Tie them with one.weight = other.weight. {DENSE_ONLY}",
        )
    handle.training.was_matrix = bool(handle.training.holders)

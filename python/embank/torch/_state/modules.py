"""Puts its table's mark into a module's `state_dict` for each handle, and checks it on loading.

A mark is a small plain tensor under the key that the weight would have. A state without that key
loads as it is, and a matrix under it is assigned to the table.
"""

import contextvars
import functools
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

import embank
from embank._job import describe_tables
from embank._layer_tables import reader_of
from embank._marks import marks_of, outdated
from embank.torch._inputs import table_error
from embank.torch._parameter.dispatch import never_compiled
from embank.torch._parameter.handle import TableHandle
from embank.torch._parameter.whole_rows import assign_rows
from embank.torch._state.callers import is_library_loading, tell_callbacks_of_load, wants_matrix
from embank.torch._state.mark_tensors import NO_MARK, as_mark


class OtherRowsError(embank.ConflictError, RuntimeError):
    """Programs expect the second base of a state that does not fit."""


@dataclass
class _Loading:
    """One call of `load_state_dict`."""

    is_strict: bool
    checked: set[tuple[int, int]] = field(default_factory=set)  # Ids of a handle and of its value.


_LOADING = contextvars.ContextVar[_Loading | None]("embank_loading", default=None)
# For a module that is being loaded: the keys that torch will miss, since they were taken out.
_TAKEN: weakref.WeakKeyDictionary[torch.nn.Module, set[str]] = weakref.WeakKeyDictionary()
# By a handle's id and mark, so that tied modules share one tensor, by which a tie is recognized.
_MATRICES = weakref.WeakValueDictionary[tuple[int, bytes], torch.Tensor]()


def keep_handles_out_of_state(module: torch.nn.Module, keys: dict[str, str]) -> None:
    """`keys` gives the key in the state for the name of each of the module's handles."""
    if "_embank_keys" not in vars(module):
        vars(module)["_embank_keys"] = {}
        module._register_state_dict_hook(_save)  # type: ignore[no-untyped-call]
        module._register_load_state_dict_pre_hook(_load, with_module=True)  # type: ignore[no-untyped-call]
        module.register_load_state_dict_post_hook(_after_load)  # type: ignore[no-untyped-call]
    vars(module)["_embank_keys"] = keys | vars(module)["_embank_keys"]


@functools.cache
def hook_tied_modules() -> None:
    """Any module may be tied to a table, by `module.weight = layer.weight`."""

    def on_parameter(module: torch.nn.Module, name: str, parameter: Any) -> None:
        if type(parameter) is TableHandle:
            keep_handles_out_of_state(module, {name: name})

    torch.nn.modules.module.register_module_parameter_registration_hook(on_parameter)
    _check_marks_first()


def marks_of_handles(handles: Iterable[TableHandle]) -> dict[int, bytes]:
    """By the handle's id. A stale copy's is that of the rows that it had.

    A closed store gives a mark that no table has, so that the dense weights can still be saved.
    """
    marks: dict[int, bytes] = {}
    for own in _by_source(handles):
        source, names = own[0].source, [each.table for each in own]
        is_closed = reader_of(source)._handle.closed
        found = dict.fromkeys(names, NO_MARK) if is_closed else marks_of(source, names)
        marks |= {id(each): each.rows_view.stale_at or found[each.table] for each in own}
    return marks


def with_other_rows(marks: Mapping[TableHandle, bytes]) -> list[TableHandle]:
    """The handles whose tables do not hold the rows of these marks, and are not exempt."""
    found: list[TableHandle] = []
    for own in _by_source(marks):
        while own:  # Two layers on one table may have two marks.
            wanted = {each.table: marks[each] for each in own}
            names = outdated(own[0].source, wanted)
            found += (each for each in own if each.table in names)
            own = [each for each in own if marks[each] != wanted[each.table]]
    return found


def other_rows_error(what: str, handles: Iterable[TableHandle], to_go_on: str) -> OtherRowsError:
    return OtherRowsError(
        f"{what} goes with other rows than those now in "
        f"{describe_tables({each.table for each in handles})}, and does not hold them itself. To "
        "keep both, save it with embank.torch.save and resume with embank.torch.load, or give your "
        "trainer embank.lightning.Checkpoints(), embank.transformers.Checkpoints() or "
        "embank.accelerate.register(accelerator). embank.lightning.load stands in for Lightning's "
        "load_from_checkpoint. embank.torch.to_torch(model) gives a model whose state holds the "
        f"rows. To go on with the rows as they are, {to_go_on}"
    )


def _check_marks_first() -> None:
    """torch has no hook that is told `strict`, or that runs before the first weight is loaded."""
    load = torch.nn.Module.load_state_dict

    @functools.wraps(load)
    def load_state_dict(
        self: torch.nn.Module, state_dict: Any, strict: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        tell_callbacks_of_load(self)
        loading = _Loading(strict)
        if isinstance(state_dict, Mapping):
            given: list[tuple[TableHandle, Any]] = []
            for path, module in self.named_modules(remove_duplicate=False):
                prefix = path and path + "."
                _check_no_mark_for_plain_layer(module, prefix, state_dict)
                keys = _keys(module, prefix).items()
                given += ((handle, state_dict[key]) for key, handle in keys if key in state_dict)
            _check(given, loading)
        token = _LOADING.set(loading)
        try:
            return load(self, state_dict, strict, *args, **kwargs)
        finally:
            _LOADING.reset(token)

    torch.nn.Module.load_state_dict = load_state_dict  # type: ignore[method-assign]


def _check_no_mark_for_plain_layer(
    module: torch.nn.Module, prefix: str, state: Mapping[str, Any]
) -> None:
    """torch would report only that the shapes differ."""
    is_plain = isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
    if is_plain and not _handles(module) and as_mark(state.get(key := f"{prefix}weight")):
        raise OtherRowsError(
            f"size mismatch for {key}: this state_dict is a converted model's, and its rows are in "
            "a store. Convert this model too before you load it, with embank.lightning.load in "
            "place of load_from_checkpoint, or take the state of embank.torch.to_torch(model)"
        )


def _handles(module: torch.nn.Module) -> dict[str, TableHandle]:
    return {k: v for k, v in module._parameters.items() if type(v) is TableHandle}


def _key(module: torch.nn.Module, name: str) -> str:
    key: str = vars(module).get("_embank_keys", {}).get(name, name)
    return key


def _keys(module: torch.nn.Module, prefix: str) -> dict[str, TableHandle]:
    """A state that was made from `named_parameters` has a handle under its own name."""
    handles = _handles(module).items()
    return {prefix + key: each for name, each in handles for key in (_key(module, name), name)}


def _by_source(handles: Iterable[TableHandle]) -> list[list[TableHandle]]:
    found: dict[int, list[TableHandle]] = {}
    for handle in handles:
        found.setdefault(id(handle.source), []).append(handle)
    return list(found.values())


@never_compiled
def _save(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    handles = _handles(module)
    marks = marks_of_handles(handles.values())
    for name, handle in handles.items():
        if _key(module, name) != name:
            state.pop(prefix + name, None)
        state[prefix + _key(module, name)] = _entry(handle, marks[id(handle)])


def _entry(handle: TableHandle, mark: bytes) -> torch.Tensor:
    if handle.vocabulary_size is None or not wants_matrix(handle.is_small_matrix()):
        return handle.rows_view.lend(mark)
    if (matrix := _MATRICES.get((id(handle), mark))) is None:
        matrix = _MATRICES[id(handle), mark] = handle.detach().clone()
    return matrix


def _load(
    module: torch.nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    *_: Any,
) -> None:
    """It checks the marks too, since a hook of an outer module may have renamed their keys."""
    keys = _keys(module, prefix)
    _TAKEN[module] = set(keys)
    given = [(handle, state.pop(key)) for key, handle in keys.items() if key in state]
    _check(given, _LOADING.get() or _Loading(strict))
    for handle, value in given:
        handle.rows_view.accept_rows()
        if _is_matrix(value):
            _assign(handle, value)
            if metadata.get("assign_to_params_buffers"):
                handle.move(
                    functools.partial(torch.Tensor.to, device=value.device, dtype=value.dtype)
                )


def _after_load(module: torch.nn.Module, result: Any) -> None:
    taken = _TAKEN.pop(module, ())
    result.missing_keys[:] = [key for key in result.missing_keys if key not in taken]


def _check(given: list[tuple[TableHandle, Any]], loading: _Loading) -> None:
    marks: dict[TableHandle, bytes] = {}
    for handle, value in given:
        if not _is_matrix(value) and (id(handle), id(value)) not in loading.checked:
            loading.checked.add((id(handle), id(value)))
            handle.rows_view.lent = [each for each in handle.rows_view.lent if each is not value]
            marks[handle] = _as_mark(handle, value, loading)
    refused = with_other_rows(marks)
    if refused and _is_strict(loading):
        to_go_on = "pass strict=False" if loading.is_strict else "load it yourself, not strictly"
        raise other_rows_error("this state_dict", refused, to_go_on)
    for handle in marks.keys() - refused:
        _note_match(handle)


def _is_strict(loading: _Loading) -> bool:
    return loading.is_strict or is_library_loading()


def _is_matrix(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and type(value) is not TableHandle and value.dim() == 2


def _as_mark(handle: TableHandle, value: Any, loading: _Loading) -> bytes:
    """What is no mark gives no bytes, which no table has."""
    if type(value) is TableHandle:
        return marks_of_handles([value])[id(value)]
    if (mark := as_mark(value)) is not None:
        return mark
    if not _is_strict(loading):
        return b""
    raise OtherRowsError(
        f"table {handle.table!r}: its entry in the state_dict is neither a matrix nor the mark "
        "that says which rows the state goes with. To cast or average the rows too, take the state "
        "of embank.torch.to_torch(model). To go on with the rows as they are, pass strict=False"
    )


def _assign(handle: TableHandle, matrix: torch.Tensor) -> None:
    rows, dim = handle.vocabulary_size, handle.empty.shape[1]
    if matrix.shape != (rows or max(len(matrix), 1), dim) or matrix.is_meta:
        has = "no values" if matrix.is_meta else f"the shape {tuple(matrix.shape)}"
        raise OtherRowsError(
            f"table {handle.table!r}: size mismatch: its weight in the state_dict has {has}, and "
            f"the table takes {rows or 'one or more'} rows of {dim} numbers"
        )
    blank = handle.blank
    if blank is not None and 0 <= blank < len(matrix) and matrix[blank].any():
        cause = "its padding row reads as zeros, but is not zero in the state_dict"
        raise table_error(handle.table, f"{cause}. Make the layer with from_pretrained or convert")
    assign_rows(handle, matrix.detach())
    _note_match(handle)


def _note_match(handle: TableHandle) -> None:
    handle.rows_view.stale_at = None
    if isinstance(handle.source, embank.Store):
        handle.source._handle.job.matched.add(handle.table)

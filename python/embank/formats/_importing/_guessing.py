"""Guesses from names and shapes which tensors are tables, and which are their ids and slots."""

import re
from collections.abc import Collection, Mapping

import numpy as np

from embank.errors import InvalidArgumentError
from embank.formats._dtypes import is_integer, to_float32
from embank.formats._files import damaged, stem_of
from embank.formats._report import listed
from embank.formats._source import ImportRequest, Layout, Source, is_matrix, matches
from embank.formats._tensors import Tensor

_SMALL_BYTES = 16 << 20
_LARGER_THAN_LAYERS = 256 << 20

_ROWS = re.compile(r"(|.*[/._-])(rows|values|vectors|embeddings?|weights?)", re.DOTALL)
_IDS = ("ids", "id", "keys")
_SLOT = re.compile(r"(?:(.*)/)?slots/([^/]+)", re.DOTALL)
_WEIGHT = re.compile(r"(|.*[/._])(?:weights?|kernel|w)(\d*(?::\d+)?)", re.DOTALL | re.IGNORECASE)
_KERNEL = re.compile(r"kernel(_\d+)?(:\d+)?$")
_TABLE_WORD = re.compile(r"emb|^table|lookup|^wte$|^wpe$")
_LAYER_WORD = re.compile(
    r"fc|dense|linear|lin|mlp|proj|projection|conv|attn|attention|head|classifier|cross|gate"
    r"|lstm|gru|rnn|ih|hh|norm|bn|bias|mask|lora"
)


def guess_tables(
    source: Source,
    request: ImportRequest,
    *,
    sliced: Collection[str] = (),
    hints: Mapping[str, str] | None = None,
) -> None:
    """Sorts the matrices into `source.tables` and `source.layers`.

    `sliced` has the keys of the tensors that were saved in slices, which are likely the tables.
    `hints` gives a key a second name to judge it by.
    """
    keys = {source.name_of(key): key for key in source.tensors if key not in source.state}
    slots: dict[str, dict[str, str]] = {}
    for name, key in keys.items():
        if slot := _SLOT.fullmatch(name):
            slots.setdefault(slot[1] or "", {})[slot[2]] = key
    for name, key in keys.items():
        if not is_matrix(source.tensors[key]) or _SLOT.fullmatch(name):
            continue
        layout = Layout(key)
        certain = len(source.tensors) == 1
        if (rows := _ROWS.fullmatch(name)) and not matches(request.dense, name, key):
            layout.ids = _ids_beside(source, keys, rows[1])
            if layout.ids or (rows[2] == "rows" and rows[1][-1:] in ("", "/")):
                name, certain = rows[1][:-1], True
        layout.slots = slots.get(name, {})
        name = name or stem_of(request.path)
        if name in source.tables and matches(request.skip, key, source.name_of(key)):
            continue
        other = source.tables[name].rows if name in source.tables else None
        if other is not None and not matches(request.skip, other, source.name_of(other)):
            raise InvalidArgumentError(
                f"{request.path}: both {other!r} and {key!r} would be the table {name!r}. "
                f"Give --dense or --skip for one"
            )
        if certain or layout.slots or source.tensors[key].bytes >= _LARGER_THAN_LAYERS:
            is_table: bool | None = True
        elif key in sliced:
            is_table = not _KERNEL.search(name)
        else:
            is_table = _by_name(source, keys, name)
            if is_table is None:
                is_table = _by_name(source, keys, (hints or {}).get(key, ""))
            if is_table is None:
                is_table = not sliced and _could_be_a_table(source.tensors[key])
        (source.tables if is_table else source.layers)[name] = layout
    source.state |= {key for found in slots.values() for key in found.values()}
    _strip_dense_prefix(source)


def _ids_beside(source: Source, keys: dict[str, str], prefix: str) -> str | None:
    for key in filter(None, (keys.get(prefix + leaf) for leaf in _IDS)):
        ids = source.tensors[key]
        if ids.shape and ids.width == 1 and (is_integer(ids.dtype) or key.endswith(_IDS[:2])):
            return key
    return None


def _by_name(source: Source, keys: dict[str, str], name: str) -> bool | None:
    """Whether the matrix is a table, or None if its name does not say."""
    if _KERNEL.search(name):
        return False
    if weight := _WEIGHT.fullmatch(name):
        biases = (keys.get(weight[1] + bias + weight[2]) for bias in ("bias", "biases", "b"))
        if any(len(source.tensors[key].shape) == 1 for key in biases if key):
            return False
    # The word nearest to the tensor decides: "embeddings.proj.weight" is a layer.
    for word in reversed(re.findall(r"[a-z]+", name.lower())):
        if _TABLE_WORD.search(word):
            return True
        if _LAYER_WORD.fullmatch(word):
            return False
    return False if re.fullmatch(r"[wW]\d*", name) else None


def _could_be_a_table(tensor: Tensor) -> bool:
    """False for an attention mask or the like, whose infinities no table can hold."""
    small = tensor.bytes <= _SMALL_BYTES
    return not small or bool(np.isfinite(to_float32(tensor.read(), tensor.dtype)).all())


def _strip_dense_prefix(source: Source) -> None:
    """In files that call tables `TABLE/rows`, `dense/NAME` is the dense parameter NAME."""
    certain = {name: t for name, t in source.tables.items() if t.rows == f"{name}/rows"}
    taken = {key for layout in certain.values() for key in layout.keys}
    others = [key for key in source.tensors if key not in taken]
    if certain and all(key.startswith("dense/") for key in others):
        source.names.update({key: key.removeprefix("dense/") for key in others})
        source.layers = {source.names[k]: Layout(k) for k in others if is_matrix(source.tensors[k])}
        source.tables = certain


def attach_ids(source: Source, request: ImportRequest, key: str) -> None:
    """Makes the tensor `key` the ids of the tables with as many rows, or of those that lack ids."""
    if key not in source.tensors:
        raise InvalidArgumentError(
            f"{request.path} has no tensor {key!r} to take the ids from, "
            f"only {listed(list(source.tensors))}"
        )
    height = source.tensors[key].height
    layouts = [*source.tables.values(), *source.layers.values()]
    fitting = [layout for layout in layouts if source.tensors[layout.rows].height == height]
    if not fitting:
        raise damaged(source.tensors[key].file, f"no matrix has a row for each of {height:,} ids")
    if any(each.ids is None and each in fitting for each in source.tables.values()):
        fitting = [layout for layout in fitting if layout.ids is None]
    for layout in fitting:
        layout.ids = key

"""Swaps a model's `torch.nn` embedding layers for embank's."""

import copy
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

import embank
from embank._layer_tables import Source, layer_source
from embank._pretrained import Model, note_reader
from embank._pretrained.readers import Variable, result_variable
from embank.torch._converting import torchrec
from embank.torch._converting.in_backward import carry_over
from embank.torch._converting.obstacles import TorchLayer, layers_to_swap, ties
from embank.torch._converting.pretrained import Pretrained, copy_tables
from embank.torch._converting.subclasses import keep_own_parts, rebuild
from embank.torch._embedding import Embedding
from embank.torch._embedding_bag import EmbeddingBag
from embank.torch._parameter.base import all_handles
from embank.torch._parameter.handle import TableHandle
from embank.torch._state.copies import set_apart
from embank.torch._steps.holders import note_replaced
from embank.torch._table_layer import TableLayer

ROOT_NAME = "embedding"  # A model that is itself one layer has no path.


def convert(
    model: nn.Module,
    store: Source,
    optimizer: embank.Optimizer | str | None = None,
    *,
    prefix: str = "",
    exclude: str | Iterable[str] = (),
    reuse: bool = False,
    **table_options: Any,
) -> Any:
    """Swaps the `nn.Embedding` and `nn.EmbeddingBag` layers of `model`, and returns the model.

    A table's name is `prefix` and its layer's path, or that and ".weight" if it was imported so.
    Weights are copied only into tables that are new or empty. A table of another model is a
    `ConflictError`, unless `reuse` says that its rows are meant for this one.

    The modules at the paths in `exclude` stay, with all that is in them. A layer that would behave
    differently is refused before anything changes. Other keywords go to `store.create_table`. A
    checkpoint must have the tables already, and gives frozen layers.
    """
    layers, held_layers = layers_to_swap(model, exclude)
    store = layer_source(store)
    variable, heads = result_variable(model), ties(model, layers)
    sources = _sources(model, store, layers, prefix, {"optimizer": optimizer, **table_options})
    if model not in layers.values():
        _check_no_tie_is_cut(store, sources)
    copy_tables(store, list(sources), _description(model, prefix, variable), reuse=reuse)
    swaps: dict[nn.Module, nn.Module] = {}
    weights: dict[int, nn.Parameter] = {}
    for source, sharing in sources.items():
        weight = sharing[0].weight
        if source.is_dense_import and isinstance(store, embank.Checkpoint):
            weights[id(weight)] = _load_in_place(source, sharing)
            continue
        counterparts = _counterparts(source, store, sharing, held_layers)
        swaps.update(zip(sharing, counterparts, strict=True))
        weights[id(weight)] = counterparts[0].handles[source.name]
        note_reader(store, source, counterparts[0], swaps.get(model, model), variable)
    for module, name, weight in heads.values():
        setattr(swaps.get(module, module), name, weights[id(weight)])
    for path, layer in layers.items():
        if path and layer in swaps:
            parent, _, name = path.rpartition(".")
            holder = model.get_submodule(parent)
            swaps.get(holder, holder).register_module(name, swaps[layer])
    torchrec.join(model)
    return swaps.get(model, model)


def _sources(
    model: nn.Module,
    store: Source,
    layers: dict[str, TorchLayer],
    prefix: str,
    options: dict[str, Any],
) -> dict[Pretrained, list[TorchLayer]]:
    """A source for each weight, with the layers that share it."""
    paths_by_weight: dict[int, list[str]] = {}
    for path, layer in layers.items():
        paths_by_weight.setdefault(id(layer.weight), []).append(path)
    heads, initializers = ties(model, layers), torchrec.initializers(model)
    sources = {}
    for paths in paths_by_weight.values():
        sharing = list(dict.fromkeys(layers[path] for path in paths))
        weight = sharing[0].weight
        head_keys = [key for key, tie in heads.items() if tie.weight is weight]
        keys = [*(f"{path}.weight".lstrip(".") for path in paths), *head_keys]
        source = Pretrained(
            prefix + (_uncompiled(paths[0]) or ROOT_NAME),
            weight,
            next((str(each.mode) for each in sharing if isinstance(each, nn.EmbeddingBag)), None),
            options,
            frozen=not weight.requires_grad or isinstance(store, embank.Checkpoint),
            imported_as=[prefix + _uncompiled(key) for key in keys],
        )
        source.is_tied = bool(head_keys)
        if source.is_tied and source.vocabulary_size != source.rows:
            raise source.error(
                f"its weight is tied to {head_keys[0]!r}, and so has {source.rows} rows"
            )
        initializer = initializers.get(sharing[0], embank.Normal(0, 1))
        is_unknown = isinstance(initializer, str)
        source.initializer = f"{initializer}. Pass initializer=" if is_unknown else initializer
        if head_keys or len(sharing) > 1:  # Others read and train what is padding to one layer.
            source.zero_rows = [e.padding_idx for e in sharing if e.padding_idx is not None]
        sources[source] = sharing
    return sources


def _check_no_tie_is_cut(store: Source, sources: dict[Pretrained, list[TorchLayer]]) -> None:
    """Two models that share a layer would each train a table of their own for it."""
    tables = {id(h.training.replaces()): h.table for h in all_handles() if h.source is store}
    for source, (layer, *_) in sources.items():
        table = tables.get(id(layer.weight), source.name)
        if not source.frozen and table not in (source.name, *source.imported_as):
            raise source.error(
                f"another model shares its weight, and was converted with it in table {table!r}. "
                "Convert both in one call, as with torch.nn.ModuleList([one, other])"
            )


def _uncompiled(path: str) -> str:
    """Without torch.compile's wrapper, so that compiling does not change a table's name."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def _description(model: nn.Module, prefix: str, variable: Variable | None) -> Model:
    """It is the same whichever layers are excluded, or have been converted before."""
    matrices = {
        id(getattr(m, "weight", None)) for m in model.modules() if isinstance(m, TorchLayer)
    }
    shapes = sorted(
        (_uncompiled(name), [] if isinstance(each, nn.UninitializedParameter) else [*each.shape])
        for name, each in model.named_parameters()
        if id(each) not in matrices and not isinstance(each, TableHandle)
    )
    is_evaluator = not model.training or not any(each.requires_grad for each in model.parameters())
    name = type(getattr(model, "_orig_mod", model)).__name__
    return Model(name, shapes, is_evaluator, bool(prefix), variable)


def _counterparts(
    source: Pretrained, store: Source, sharing: list[TorchLayer], held_layers: set[nn.Module]
) -> list[TableLayer]:
    weight = sharing[0].weight
    counterparts: list[TableLayer] = []
    for layer in sharing:
        old, options = copy.copy(layer), {}
        make: Any = Embedding
        if isinstance(old, nn.EmbeddingBag):
            make = EmbeddingBag
            options = {"mode": old.mode, "include_last_offset": old.include_last_offset}
        if layer in held_layers:  # No swap would reach its holders, so the object itself changes.
            make = functools.partial(rebuild, layer, make)
        new = source.open_layer(make, store, old.padding_idx, **options).train(old.training)
        vars(new)["_converted_rows"] = source.rows  # For `to_torch`, if the table has no limit.
        if counterparts:
            new.weight = counterparts[0].handles[source.name]
        keep_own_parts(old, new)
        counterparts.append(new)
    handle = counterparts[0].handles[source.name]
    note_replaced(handle, weight)
    carry_over(weight, handle)
    if source.objection is not None:
        handle.rows_view.await_state(source.objection)
    for earlier in source.earlier_readers:
        if isinstance(earlier, TableLayer) and source.name in earlier.handles:
            set_apart(earlier.handles[source.name].rows_view, handle.rows_view)
    return counterparts


def _load_in_place(source: Pretrained, sharing: list[TorchLayer]) -> nn.Parameter:
    """A checkpoint cannot take a new table, so its dense parameter stays in torch's layers."""
    old = sharing[0].weight
    values = torch.tensor(
        source.matrix, dtype=old.dtype, device="cpu" if old.is_meta else old.device
    )
    weight = nn.Parameter(values, requires_grad=False)
    for layer in sharing:
        layer.weight = weight
    return weight

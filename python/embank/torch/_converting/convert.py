"""Swaps a model's `torch.nn` embedding layers for embank's."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn

import embank
from embank._layer_tables import Source
from embank.torch._converting import torchrec
from embank.torch._converting.in_backward import carry_over
from embank.torch._converting.obstacles import TorchLayer, layers_to_swap, ties
from embank.torch._converting.pretrained import Pretrained, copy_tables
from embank.torch._converting.subclasses import keep_own_parts
from embank.torch._embedding import Embedding
from embank.torch._embedding_bag import EmbeddingBag
from embank.torch._holders import note_replaced

ROOT_NAME = "embedding"  # A model that is itself one layer has no path.


def convert(
    model: nn.Module,
    store: Source,
    optimizer: embank.Optimizer | str | None = None,
    *,
    prefix: str = "",
    exclude: str | Iterable[str] = (),
    **table_options: Any,
) -> Any:
    """Swaps the `nn.Embedding` and `nn.EmbeddingBag` layers of `model`, and returns the model.

    A table's name is `prefix` and its layer's path. Weights are copied only into tables that this
    call creates. The modules at the paths in `exclude` stay, with all that is in them. A layer that
    would behave differently is refused before anything changes. Other keywords go to
    `store.create_table`. A checkpoint must have the tables already, and gives frozen layers.
    """
    layers = layers_to_swap(model, exclude)
    tied_heads = ties(model, layers)
    options = {"optimizer": optimizer, **table_options}
    sharing: dict[int, list[str]] = {}
    for path, layer in layers.items():
        sharing.setdefault(id(layer.weight), []).append(path)
    sources: dict[int, Pretrained] = {}
    for weight, paths in sharing.items():
        modes = [layers[path].mode for path in paths if isinstance(layers[path], nn.EmbeddingBag)]
        # Without torch.compile's wrapper, so that compiling does not change the table's name.
        path = ".".join(part for part in paths[0].split(".") if part != "_orig_mod")
        name, combiner = prefix + (path or ROOT_NAME), str(modes[0]) if modes else None
        sources[weight] = Pretrained(name, layers[paths[0]].weight, combiner, options)
    copy_tables(store, list(sources.values()))
    swaps: dict[nn.Module, Embedding | EmbeddingBag] = {
        layer: _counterpart(layer, store, sources[id(layer.weight)].name, options)
        for layer in dict.fromkeys(layers.values())
    }
    for paths in sharing.values():
        first, *tied = (swaps[layers[path]] for path in paths)
        handle = first.handles[first.table.name]
        note_replaced(handle, layers[paths[0]].weight)
        carry_over(layers[paths[0]].weight, handle)
        for layer in tied:
            layer.weight = handle
    for old, new in swaps.items():
        keep_own_parts(old, new)
    for name, module, layer in tied_heads:
        attribute = name.rpartition(".")[2]
        setattr(swaps.get(module, module), attribute, swaps[layer].weight)
    for source in sources.values():
        if not len(store.table(source.name)):
            warnings.warn(
                f"table {source.name!r} was there already, so it has none of the model's weights",
                stacklevel=2,
            )
    for path, layer in layers.items():
        if path:
            parent, _, attribute = path.rpartition(".")
            holder = model.get_submodule(parent)
            swaps.get(holder, holder).register_module(attribute, swaps[layer])
    torchrec.join(model)
    return swaps.get(model, model)


def _counterpart(
    layer: TorchLayer, store: Source, name: str, table_options: dict[str, Any]
) -> Embedding | EmbeddingBag:
    options = {"padding_idx": layer.padding_idx, **table_options}
    kind: type[Embedding | EmbeddingBag] = Embedding
    if isinstance(layer, nn.EmbeddingBag):
        kind = EmbeddingBag
        options.update(mode=layer.mode, include_last_offset=layer.include_last_offset)
    frozen = not layer.weight.requires_grad or isinstance(store, embank.Checkpoint)
    return kind.from_pretrained(store, name, layer.weight, frozen, **options).train(layer.training)

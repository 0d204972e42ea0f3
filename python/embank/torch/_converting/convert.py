"""Swaps a model's `torch.nn` embedding layers for embank's."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

import embank
from embank._layer_tables import Source
from embank.torch._converting.pretrained import Pretrained, copy_tables
from embank.torch._embedding import Embedding
from embank.torch._embedding_bag import EmbeddingBag
from embank.torch._holders import note_replaced

ROOT_NAME = "embedding"  # A model that is itself one layer has no path.

_TorchLayer = nn.Embedding | nn.EmbeddingBag
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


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
    layers = _layers_by_path(model, [exclude] if isinstance(exclude, str) else list(exclude))
    for path, layer in layers.items():
        if cause := _obstacle(layer) or _outside_use(layer, model, layers):
            raise embank.InvalidArgumentError(
                f"layer {path!r} cannot be converted: {cause}. To leave it, pass exclude=[{path!r}]"
            )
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
    swaps = {
        layer: _counterpart(layer, store, sources[id(layer.weight)].name, options)
        for layer in dict.fromkeys(layers.values())
    }
    for paths in sharing.values():
        first, *tied = (swaps[layers[path]] for path in paths)
        handle = first.handles[first.table.name]
        note_replaced(handle, layers[paths[0]].weight)
        for layer in tied:
            layer.weight = handle
    for source in sources.values():
        if not len(store.table(source.name)):
            warnings.warn(
                f"table {source.name!r} was there already, so it has none of the model's weights",
                stacklevel=2,
            )
    for path, layer in layers.items():
        if path:
            parent, _, attribute = path.rpartition(".")
            model.get_submodule(parent).register_module(attribute, swaps[layer])
    return swaps[layers[""]] if "" in layers else model


def _layers_by_path(model: nn.Module, exclude: list[str]) -> dict[str, _TorchLayer]:
    """The layers to swap, under every path that leads to them."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, not a {type(model).__name__}")
    modules = dict(model.named_modules(remove_duplicate=False))
    if unknown := [path for path in exclude if path not in modules]:
        raise embank.InvalidArgumentError(f"exclude names {unknown}, which the model lacks")
    kept = {module for path in exclude for module in modules[path].modules()}
    for module in modules.values():
        if isinstance(module, nn.parallel.DistributedDataParallel) and any(
            isinstance(each, _TorchLayer) and each not in kept for each in module.modules()
        ):
            raise embank.InvalidArgumentError(
                "DistributedDataParallel would go on waiting for the gradients of the old "
                "weights: convert the model first, and wrap it then"
            )
    return {
        path: module
        for path, module in modules.items()
        if isinstance(module, _TorchLayer) and module not in kept
    }


def _obstacle(layer: _TorchLayer) -> str | None:
    kind = nn.Embedding if isinstance(layer, nn.Embedding) else nn.EmbeddingBag
    if layer.max_norm is not None:
        return "embank has no max_norm"
    if layer.scale_grad_by_freq:
        return "embank has no scale_grad_by_freq"
    if getattr(layer, "mode", None) == "max":
        return 'embank has no mode="max"'
    if type(layer).forward is not kind.forward or "forward" in vars(layer):
        return f"this {type(layer).__name__} has a forward method of its own"
    if list(layer.state_dict()) != ["weight"] or not isinstance(layer.weight, nn.Parameter):
        return "it holds more than a plain weight, or computes it"
    if any(getattr(layer, hooks) for hooks in _HOOKS) or layer.weight._backward_hooks:
        return "its hooks would be lost"
    return None


def _outside_use(
    layer: _TorchLayer, model: nn.Module, layers: dict[str, _TorchLayer]
) -> str | None:
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owner = layers.get(name.rpartition(".")[0])
        if parameter is layer.weight:
            if owner is None:
                return f"its weight is tied to {name!r}, which stays in torch"
        elif _same_memory(parameter, layer.weight):
            return f"its weight shares memory with {name!r}, a parameter of its own"
    return None


def _same_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(one) or one.layout is not torch.strided or not one.numel():
        return False
    return not one.is_meta and one.device == other.device and one.data_ptr() == other.data_ptr()


def _counterpart(
    layer: _TorchLayer, store: Source, name: str, table_options: dict[str, Any]
) -> Embedding | EmbeddingBag:
    options = {"padding_idx": layer.padding_idx, **table_options}
    kind: type[Embedding | EmbeddingBag] = Embedding
    if isinstance(layer, nn.EmbeddingBag):
        kind = EmbeddingBag
        options.update(mode=layer.mode, include_last_offset=layer.include_last_offset)
    frozen = not layer.weight.requires_grad or isinstance(store, embank.Checkpoint)
    return kind.from_pretrained(store, name, layer.weight, frozen, **options).train(layer.training)

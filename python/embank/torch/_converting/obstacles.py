"""Finds the layers that `convert` is to swap, and refuses those that would behave differently."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

import embank
from embank.torch._converting import subclasses, torchrec
from embank.torch._converting.references import References
from embank.torch._layer import Layer
from embank.torch._parameter.dispatch import MAX_MATRIX_NUMBERS

TorchLayer = nn.Embedding | nn.EmbeddingBag

_HOOKS = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


class Tie(NamedTuple):
    module: nn.Module
    name: str
    weight: nn.Parameter


def layers_to_swap(
    model: nn.Module, exclude: str | Iterable[str]
) -> tuple[dict[str, TorchLayer], set[nn.Module]]:
    """The layers under every path that leads to them, and those that are also held elsewhere."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, not a {type(model).__name__}")
    exclude = [exclude] if isinstance(exclude, str) else list(exclude)
    modules = dict(model.named_modules(remove_duplicate=False))
    if unknown := [path for path in exclude if path not in modules]:
        raise embank.InvalidArgumentError(f"exclude names {unknown}, which the model lacks")
    kept = {module for path in exclude for module in modules[path].modules()}
    torchrec.check(model, kept)
    layers = {
        path: module
        for path, module in modules.items()
        if isinstance(module, TorchLayer) and not isinstance(module, Layer) and module not in kept
    }
    swapped = set(layers.values())
    for module in modules.values():
        if isinstance(module, nn.parallel.DistributedDataParallel) and any(
            each in swapped for each in module.modules()
        ):
            raise embank.InvalidArgumentError(
                "DistributedDataParallel would go on waiting for the gradients of the old "
                "weights: convert the model first, and wrap it then"
            )
    for layer in layers.values():
        if cause := _obstacle(layer):
            raise _refusal(layers, layer, cause)
    for name, (module, _, weight) in ties(model, layers).items():
        layer = next(each for each in layers.values() if each.weight is weight)
        if module in kept:
            raise _refusal(layers, layer, f"its weight is tied to {name!r}, which stays in torch")
        if weight.numel() > MAX_MATRIX_NUMBERS:
            cause = f"has more than {MAX_MATRIX_NUMBERS:,} numbers, too many to use as one tensor"
            raise _refusal(layers, layer, f"its weight is tied to {name!r}, and {cause}")
    references = References(model, list(dict.fromkeys(layers.values())))
    for each, cause in references.obstacles.items():
        raise _refusal(layers, each, cause)
    return layers, references.held_layers


def ties(model: nn.Module, layers: dict[str, TorchLayer]) -> dict[str, Tie]:
    """By their paths, the parameters of other modules that are the weight of one of `layers`."""
    weights = {id(layer.weight) for layer in layers.values()}
    return {
        f"{path}.{name}".lstrip("."): Tie(module, name, parameter)
        for path, module in model.named_modules(remove_duplicate=False)
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if id(parameter) in weights and not (path in layers and name == "weight")
    }


def _obstacle(layer: TorchLayer) -> str | None:
    if layer.max_norm is not None:
        return "embank has no max_norm"
    if layer.scale_grad_by_freq:
        return "embank has no scale_grad_by_freq"
    if isinstance(layer, nn.EmbeddingBag) and layer.mode == "max":
        return 'embank has no mode="max"'
    if "forward" in vars(layer):
        return "its forward method has been replaced"
    if type(layer._parameters.get("weight")) is not nn.Parameter:
        return "it has no plain weight, or computes it"
    weight_hooks = layer.weight._backward_hooks or layer.weight._post_accumulate_grad_hooks
    hooks = [hook for kind in _HOOKS for hook in getattr(layer, kind).values()]
    if weight_hooks or not all(map(subclasses.is_kept_hook, hooks)):
        return "its hooks would be lost, so register them after convert"
    return subclasses.obstacle(layer)


def _refusal(layers: dict[str, TorchLayer], layer: nn.Module, cause: str) -> Exception:
    paths = [path for path, each in layers.items() if each is layer or each.weight is layer.weight]
    path = next(path for path, each in layers.items() if each is layer)
    return embank.InvalidArgumentError(
        f"layer {path!r} cannot be converted: {cause}. To leave it, pass exclude={paths}"
    )

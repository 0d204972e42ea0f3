"""Finds what a model holds of its embedding layers in places that `convert` cannot swap."""

import gc
import logging
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from embank._base_store import BaseStore

# The search ends at these. They lead out of the model and into the whole program, and an optimizer
# that holds an old weight is reported by its own step.
_BOUNDARIES = (
    type,
    types.ModuleType,
    types.FrameType,
    logging.Logger,
    BaseStore,
    torch.optim.Optimizer,
)


class References:
    """What the model reaches of `layers`, other than as submodules and tied parameters."""

    def __init__(self, model: nn.Module, layers: Collection[nn.Module]) -> None:
        self.held_layers: set[nn.Module] = set()  # Such as those in a plain list.
        self.obstacles: dict[nn.Module, str] = {}  # Where a layer's weight would go stale.
        weights = {layer: layer.get_parameter("weight") for layer in layers}
        spans = [(layer, span) for layer, weight in weights.items() if (span := _span(weight))]
        for name, parameter in model.named_parameters():
            for layer in _overlapping(parameter, spans):
                if parameter is not weights[layer]:
                    cause = f"its weight shares memory with {name!r}, a parameter of its own"
                    self.obstacles.setdefault(layer, cause)
        for name, value in _unregistered(model, weights) if weights else ():
            if issubclass(type(value), nn.Module) and value in weights:
                self.held_layers.add(value)
            for layer in _overlapping(value, spans) if _is_tensor(value) else ():
                cause = (
                    f"the model also holds its weight in {name!r}, which would keep the old rows. "
                    "Take it out of there before you convert, and put the new one in afterwards"
                    if value is weights[layer]
                    else f"its weight shares memory with {name!r}, which would keep the old rows"
                )
                self.obstacles.setdefault(layer, cause)


def _unregistered(model: nn.Module, layers: Collection[nn.Module]) -> Iterator[tuple[str, Any]]:
    """Every object that the attributes and buffers of the modules lead to, with that attribute."""
    seen: dict[int, Any] = {
        id(each): each
        for module in model.modules()
        if module not in layers
        for each in (module, vars(module), module._modules, module._parameters)
    }
    ends = {id(layer) for layer in layers}
    for path, module in model.named_modules():
        for name, attribute in {**vars(module), **module._buffers}.items():
            waiting = [] if name in ("_modules", "_parameters", "_buffers") else [attribute]
            while waiting:
                value = waiting.pop()
                # Untracked objects, such as numbers and texts, can hold no tensor.
                is_container = gc.is_tracked(value) and not issubclass(type(value), _BOUNDARIES)
                if is_container and id(value) not in seen:
                    seen[id(value)] = value
                    yield f"{path}.{name}".lstrip("."), value
                    waiting += [] if id(value) in ends else _referents(value)


def _is_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor)  # isinstance would run the code of a proxy.


def _referents(value: Any) -> list[Any]:
    if type(value) is types.FunctionType:  # Its globals are the program's, not the model's.
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    return [] if _is_tensor(value) else gc.get_referents(value)


_Span = tuple[object, int, int]


def _span(tensor: torch.Tensor) -> _Span | None:
    """Where a tensor's values lie: in which memory, and from which byte up to which."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return None
    if tensor.is_nested or not tensor.numel():
        return None
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    # Meta tensors have no addresses, but a view has the storage of its base.
    memory = tensor.untyped_storage()._cdata if tensor.is_meta else tensor.device
    start = tensor.storage_offset() * tensor.element_size() if tensor.is_meta else tensor.data_ptr()
    return memory, int(start), int(start) + (last + 1) * tensor.element_size()


def _overlapping(tensor: torch.Tensor, spans: list[tuple[nn.Module, _Span]]) -> list[nn.Module]:
    if (span := _span(tensor)) is None:
        return []
    memory, start, end = span
    return [layer for layer, its in spans if its[0] == memory and its[1] < end and start < its[2]]

"""Finds what a model holds of a layer that `convert` could not swap: it would go stale."""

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


def find_stray_reference(
    model: nn.Module, layers: Collection[nn.Module]
) -> tuple[nn.Module, str] | None:
    """One of `layers` that the model also reaches by another way, and which way that is.

    Registered submodules and parameters are no obstacle, since `convert` replaces them.
    """
    owners = {id(each): layer for layer in layers for each in (layer, layer.weight)}
    spans = [(layer, span) for layer in layers if (span := _span(layer.get_parameter("weight")))]
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            for layer in _overlapping(parameter, spans):
                if parameter is not layer.weight:
                    return layer, f"its weight shares memory with {name!r}, a parameter of its own"
    for name, value in _unregistered(model, owners):
        if (layer := owners.get(id(value))) is not None:
            what = "the layer" if value is layer else "its weight"
            return layer, (
                f"the model also holds {what} in {name!r}, which would keep the old rows. Take it "
                "out of there before you convert, and put the new one in afterwards"
            )
        if isinstance(value, torch.Tensor):
            for layer in _overlapping(value, spans):
                return (
                    layer,
                    f"its weight shares memory with {name!r}, which would keep the old rows",
                )
    return None


def _unregistered(model: nn.Module, wanted: Collection[int]) -> Iterator[tuple[str, Any]]:
    """Every object that the attributes and buffers of the modules lead to, with that attribute."""
    staying = (module for module in model.modules() if id(module) not in wanted)
    seen: dict[int, Any] = {
        id(each): each
        for module in staying
        for each in (module, vars(module), module._modules, module._parameters)
    }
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
                    waiting += _referents(value)


def _referents(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):  # Its globals are the program's, not the model's.
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    return [] if isinstance(value, torch.Tensor) else gc.get_referents(value)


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
    return memory, start, start + (last + 1) * tensor.element_size()


def _overlapping(tensor: torch.Tensor, spans: list[tuple[nn.Module, _Span]]) -> list[nn.Module]:
    if (span := _span(tensor)) is None:
        return []
    memory, start, end = span
    return [layer for layer, its in spans if its[0] == memory and its[1] < end and start < its[2]]

"""What every layer shares: a table, a tape, and the way from pulled rows to a tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

import embank
from embank.torch._inputs import padding_id
from embank.torch._lookups import Lookup
from embank.torch._tape import Tape

LayerT = TypeVar("LayerT", bound="Layer")
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_CPU = torch.device("cpu")


def store_side(device: torch.device) -> torch.device:
    """Where a lookup for `device` meets the store, which reads CUDA and host memory."""
    return device if device.type == "cuda" else _CPU


def never_compiled(function: FunctionT) -> FunctionT:
    """Keeps torch.compile out of a call to the store, which it cannot trace."""
    return cast(FunctionT, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


class Layer(torch.nn.Module):
    """A module that reads one table. It has no parameters and an empty `state_dict`."""

    placement: torch.Tensor

    def __init__(
        self,
        store: embank.Store,
        name: str,
        dim: int,
        padding_idx: int | None,
        combiner: str,
        table_options: dict[str, Any],
    ) -> None:
        super().__init__()
        self.padding_idx = padding_id(padding_idx, table_options.get("vocabulary_size"), name)
        # Every lookup names its own mode, so layers that pool differently can share a table.
        if name in store.tables():
            combiner = store.table(name).spec.combiner
        self.store = store
        self.table = store.create_table(name, dim, **{"combiner": combiner, **table_options})
        self.embedding_dim = self.table.dim
        self.requires_grad = True
        self.tape = Tape(name)
        # Holds nothing, but follows model.to(), .double() and the like, as a weight would.
        self.register_buffer("placement", torch.empty(0), persistent=False)

    def requires_grad_(self: LayerT, requires_grad: bool = True) -> LayerT:
        """Freezes or thaws this layer's lookups."""
        self.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.tape.clear()

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table.name!r}, {self.embedding_dim}{padding}"

    def _output_device(self, input: Any) -> torch.device:
        """The layer's device if it was moved, or else the input's."""
        placement = self.placement
        moved = not placement.is_cpu
        return placement.device if moved or not isinstance(input, torch.Tensor) else input.device

    def _pull(self, feature: torch.Tensor | embank.Bags) -> tuple[torch.Tensor, int]:
        pulled = self.store.pull({self.table.name: feature})
        rows = pulled[self.table.name]
        return rows if isinstance(rows, torch.Tensor) else torch.from_numpy(rows), pulled.version

    def _watched(self, rows: torch.Tensor, lookup: Lookup, version: int) -> torch.Tensor:
        if self.requires_grad and torch.is_grad_enabled():
            return self.tape.watch(rows, lookup, version)
        return rows


def layers_of(model: torch.nn.Module) -> list[Layer]:
    return [module for module in model.modules() if isinstance(module, Layer)]


def extend_zero_grad(model: torch.nn.Module) -> None:
    """Makes `zero_grad()` of `model`, and of its parts, reach the layers inside.

    torch's visits only parameters and has no hook. A loop that discards a batch with it would
    otherwise push that batch's row gradients with the next one.
    """
    for module in model.modules():
        if not isinstance(module, Layer) and layers_of(module):
            # A partial, unlike a closure, follows its module through deepcopy and pickle.
            vars(module).setdefault("zero_grad", functools.partial(_zero_grad, module))


def _zero_grad(module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    type(module).zero_grad(module, *args, **kwargs)
    for layer in layers_of(module):
        layer.zero_grad()

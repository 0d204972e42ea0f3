"""What every layer shares: its tables, their tapes, and the way from pulled rows to tensors."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numpy as np
import torch

import embank
from embank._layer_tables import open_table
from embank.torch._inputs import padding_id
from embank.torch._prefetch import prefetches_of
from embank.torch._reads import Read, as_request
from embank.torch._tape import Tape, watch

LayerT = TypeVar("LayerT", bound="Layer")
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

CPU = torch.device("cpu")


def store_side(device: torch.device) -> torch.device:
    """Where a lookup for `device` meets the store, which reads CUDA and host memory."""
    return device if device.type == "cuda" else CPU


def never_compiled(function: FunctionT) -> FunctionT:
    """Keeps torch.compile out of a call to the store, which it cannot trace."""
    return cast(FunctionT, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


class Layer(torch.nn.Module):
    """A module that reads `tables` of one store. It has no parameters and an empty `state_dict`."""

    def __init__(self, store: embank.Store, tables: Iterable[embank.Table]) -> None:
        super().__init__()
        self.store = store
        self.tables = {table.name: table for table in tables}
        self.dims = {name: table.dim for name, table in self.tables.items()}
        self.tapes = {name: Tape(name) for name in self.tables}
        self.requires_grad = True
        # Holds nothing, but follows model.to(), .double() and the like, as a weight would. As a
        # buffer, it would make every forward pass under DDP wait for the other ranks.
        self.placement = torch.empty(0)

    def requires_grad_(self: LayerT, requires_grad: bool = True) -> LayerT:
        """Freezes or thaws this layer's lookups."""
        self.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for tape in self.tapes.values():
            tape.clear()

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                f"embank's {type(self).__name__} has no weight: its rows are in the store. Read "
                "them by calling the layer, and set them with its table's assign()"
            )
        return super().__getattr__(name)

    def _apply(
        self: LayerT, fn: Callable[[torch.Tensor], torch.Tensor], *_: Any, **__: Any
    ) -> LayerT:
        self.placement = fn(self.placement)
        return self

    def _output_device(self, ids: Any) -> torch.device:
        """The layer's device if it was moved, or else that of the ids."""
        placement = self.placement
        # DataParallel's copies of a module all keep the original's placement.
        moved = not placement.is_cpu and "_is_replica" not in vars(self)
        return placement.device if moved or not isinstance(ids, torch.Tensor) else ids.device

    def _serve(self, reads: list[Read], device: torch.device) -> list[torch.Tensor]:
        """The output of each read, from one pull."""
        pulled = self._pull(reads)
        answers = {table: iter(entry) for table, entry in pulled.items()}
        dtype = self.placement.dtype
        converted = dtype is not torch.float32 or device != CPU
        outputs: list[torch.Tensor] = []
        for read in reads:
            rows = next(answers[read.table])
            if type(rows) is np.ndarray:
                rows = torch.from_numpy(rows)
            if converted:
                rows = rows.to(device, dtype if read.finish is None else torch.float32)
            if read.blank is not None:
                rows.masked_fill_((read.lookup.ids == read.blank).to(device).unsqueeze(-1), 0)
            outputs.append(rows)
        if self.requires_grad and torch.is_grad_enabled():
            sources = [(self.tapes[read.table], read.lookup) for read in reads]
            outputs = list(watch(outputs, sources, pulled.version))
        return [
            rows if read.finish is None else read.finish(rows).to(dtype)
            for read, rows in zip(reads, outputs, strict=True)
        ]

    def _pull(self, reads: list[Read]) -> embank.Pulled:
        try:
            pulled = prefetches_of(self.store).take(reads)
            return self.store.pull(as_request(reads)) if pulled is None else pulled
        except embank.InvalidArgumentError:
            for read in reads:
                if read.unchecked is not None:
                    read.unchecked.check_offsets(read.table)  # Its message uses torch's terms.
            raise


class TableLayer(Layer):
    """A layer on one table."""

    def __init__(
        self,
        store: embank.Store,
        name: str,
        dim: int,
        padding_idx: int | None,
        combiner: str,
        table_options: dict[str, Any],
    ) -> None:
        padding = padding_id(padding_idx, table_options.get("vocabulary_size"), name)
        table = open_table(store, name, dim, combiner, table_options)
        super().__init__(store, [table])
        self.table = table
        self.padding_idx = padding
        self.embedding_dim = self.dims[name]
        self.num_embeddings: int | None = table_options.get("vocabulary_size")

    @never_compiled
    def prefetch(self, *args: Any, **kwargs: Any) -> None:
        """Starts the pull for a later call with equal arguments, which gets the rows of now."""
        prefetches_of(self.store).start(self.store, [self._read(CPU, *args, **kwargs)])

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table.name!r}, {self.embedding_dim}{padding}"

    def _read(self, side: torch.device, *args: Any, **kwargs: Any) -> Read:
        raise NotImplementedError

    def _forward(self, input: Any, *args: Any) -> torch.Tensor:
        device = self._output_device(input)
        return self._serve([self._read(store_side(device), input, *args)], device)[0]


def layers_of(model: torch.nn.Module) -> list[Layer]:
    return [module for module in model.modules() if isinstance(module, Layer)]


def reach_layers_from(model: torch.nn.Module) -> None:
    """Makes `zero_grad` and `requires_grad_` of `model`, and of its parts, reach the layers inside.

    torch's visit only parameters and have no hook. A loop that discards a batch would otherwise
    push that batch's row gradients with the next one, and a frozen tower would go on learning.
    """
    for module in model.modules():
        if not isinstance(module, Layer) and layers_of(module):
            # A partial, unlike a closure, follows its module through deepcopy and pickle.
            vars(module).setdefault("zero_grad", functools.partial(_zero_grad, module))
            vars(module).setdefault("requires_grad_", functools.partial(_requires_grad, module))


def _zero_grad(module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    type(module).zero_grad(module, *args, **kwargs)
    for layer in layers_of(module):
        layer.zero_grad()


def _requires_grad(module: torch.nn.Module, requires_grad: bool = True) -> torch.nn.Module:
    for layer in layers_of(module):
        layer.requires_grad_(requires_grad)
    return type(module).requires_grad_(module, requires_grad)

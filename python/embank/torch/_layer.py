"""What every layer shares: its tables, their tapes, and the way from pulled rows to tensors."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numpy as np
import torch

import embank
from embank._known_tables import known_tables
from embank._layer_tables import Source, layer_source, open_table, reader_of
from embank._spec import TableSpec
from embank.torch._inputs import padding_id, table_error
from embank.torch._prefetch import prefetches_of
from embank.torch._reads import Read, as_request
from embank.torch._tape import Tape, watch

LayerT = TypeVar("LayerT", bound="Layer")
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


CPU = torch.device("cpu")

_ALL: "weakref.WeakSet[Layer]" = weakref.WeakSet()


def store_side(device: torch.device) -> torch.device:
    """Where a lookup for `device` meets the store, which reads CUDA and host memory."""
    return device if device.type == "cuda" else CPU


def never_compiled(function: FunctionT) -> FunctionT:
    """Keeps torch.compile out of a call to the store, which it cannot trace."""
    return cast(FunctionT, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


class Layer(torch.nn.Module):
    """A module that reads `tables` of one store or checkpoint, with no parameters or state."""

    def __init__(self, store: Source, tables: Iterable[embank.Table]) -> None:
        super().__init__()
        self.store = store
        self.tables = {table.name: table for table in tables}
        self.dims = {name: table.dim for name, table in self.tables.items()}
        self.tapes = {name: Tape(name) for name in self.tables}
        self.requires_grad = not self.is_read_only
        # Holds nothing, but follows model.to(), .double() and the like, as a weight would. As a
        # buffer, it would make every forward pass under DDP wait for the other ranks.
        self.placement = torch.empty(0)
        _ALL.add(self)

    @property
    def is_read_only(self) -> bool:
        """Whether it reads a checkpoint, and so is frozen for good."""
        return isinstance(self.store, embank.Checkpoint)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad" and value and self.is_read_only:
            cause = "a layer on a checkpoint is frozen. To train it, copy it with store.load"
            raise table_error(next(iter(self.tables)), cause)
        super().__setattr__(name, value)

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

    def _spec(self, table: str) -> TableSpec:
        """The table's spec as of the client's latest call, which costs no round trip."""
        return known_tables(reader_of(self.store))[table].spec

    def _outputs(
        self, reads: list[Read], pulled: embank.Pulled, device: torch.device
    ) -> list[torch.Tensor]:
        """The output of each read, from the pull that answered them all."""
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

    def _prefetch(self, reads: list[Read]) -> None:
        reader = reader_of(self.store)
        prefetches_of(reader).start(reader, reads)

    def _pull(self, reads: list[Read]) -> embank.Pulled:
        try:
            pulled = prefetches_of(reader_of(self.store)).take(reads)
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
        store: Source,
        name: str,
        dim: int,
        padding_idx: int | None,
        combiner: str | None,
        table_options: dict[str, Any],
    ) -> None:
        store = layer_source(store)
        padding_id(padding_idx, table_options.get("vocabulary_size"), name)  # Before any change.
        table = open_table(store, name, dim, combiner, table_options)
        super().__init__(store, [table])
        self.table = table
        self.padding_idx = padding_id(padding_idx, self.num_embeddings, name)
        self.embedding_dim = self.dims[name]

    @property
    def num_embeddings(self) -> int | None:
        """The table's `vocabulary_size`."""
        return self._spec(self.table.name).vocabulary_size

    @never_compiled
    def prefetch(self, *args: Any, **kwargs: Any) -> None:
        """Starts the pull for a later call with equal arguments, which gets the rows of now."""
        self._prefetch([self._read(CPU, *args, **kwargs)])

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table.name!r}, {self.embedding_dim}{padding}"

    def _read(self, side: torch.device, *args: Any, **kwargs: Any) -> Read:
        raise NotImplementedError

    def _forward(self, input: Any, *args: Any) -> torch.Tensor:
        device = self._output_device(input)
        reads = [self._read(store_side(device), input, *args)]
        return self._outputs(reads, self._pull(reads), device)[0]


def layers_of(model: torch.nn.Module) -> list[Layer]:
    return [module for module in model.modules() if isinstance(module, Layer)]


def layers_on(store: embank.Store) -> list[Layer]:
    """Those that this process has built, and that still exist."""
    return [layer for layer in list(_ALL) if layer.store is store]


def trainable_layers_of(model: torch.nn.Module) -> list[Layer]:
    return [layer for layer in layers_of(model) if not layer.is_read_only]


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
    for layer in trainable_layers_of(module):
        layer.requires_grad_(requires_grad)
    return type(module).requires_grad_(module, requires_grad)

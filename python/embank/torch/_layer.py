"""What every layer shares: its tables, their handles, and the way from pulled rows to tensors."""

import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

import embank
from embank._known_tables import known_tables
from embank._layer_tables import Source, reader_of
from embank._provenance import note_paddings
from embank._spec import TableSpec
from embank.torch import _tape
from embank.torch._inputs import table_error
from embank.torch._parameter.handle import TableHandle
from embank.torch._parameter.watch import watch
from embank.torch._prefetch import prefetches_of
from embank.torch._reads import Answers, Read, pull_reads
from embank.torch._state.modules import hook_tied_modules, keep_handles_out_of_state
from embank.torch._steps.stock import hook_optimizers
from embank.torch._tracing import Untraceable

LayerT = TypeVar("LayerT", bound="Layer")

CPU = torch.device("cpu")

_ALL: "weakref.WeakSet[Layer]" = weakref.WeakSet()
_UNSUPPORTED = ("max_norm", "scale_grad_by_freq")

# A model that release 0.1.0 pickled names these two.
_zero_grad, _requires_grad = _tape.zero_grad, _tape.requires_grad


def store_side(device: torch.device) -> torch.device:
    """Where a lookup for `device` meets the store, which reads CUDA and host memory."""
    return CPU if device == CPU or device.type != "cuda" else device  # `type` is slow to read.


class Layer(Untraceable):
    """A module that reads tables of one store or checkpoint, with a handle for each.

    `tables` gives each of them by the name of its parameter.
    """

    max_norm = None
    scale_grad_by_freq = False

    def __init__(self, store: Source, tables: Mapping[str, embank.Table]) -> None:
        super().__init__()
        self.store = store
        self.tables = {table.name: table for table in tables.values()}
        self.dims = {name: table.dim for name, table in self.tables.items()}
        self._add_handles(tables)
        self._join_process()

    def _add_handles(self, tables: Mapping[str, embank.Table]) -> None:
        self.handles: dict[str, TableHandle] = {}
        self._parameter_names = {table.name: name for name, table in tables.items()}
        for name, table in tables.items():
            empty = torch.empty((0, self.dims[table.name]), device=CPU)
            handle = TableHandle.of(self.store, table.name, empty, not self.is_read_only)
            self.handles[table.name] = self._parameters[name] = handle
        keep_handles_out_of_state(self, {n: "weight" if n == "rows" else n for n in tables})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "tapes" in state:
            self._upgrade()
        self._join_process()

    def _upgrade(self) -> None:
        """For a layer that release 0.1.0 pickled, which had no handles."""
        own = vars(self)
        del own["tapes"]
        name = "weight" if own.pop("num_embeddings", None) else "rows"
        single = own.get("table")
        self._add_handles(
            by_parameter_name(self.tables.values()) if single is None else {name: single}
        )
        self.to(own.pop("placement")).requires_grad_(own.pop("requires_grad"))
        if own.get("_blank_padding"):
            self.handles[own["table"].name].blank = own["padding_idx"]

    @property
    def is_read_only(self) -> bool:
        """Whether it reads a checkpoint, and so is frozen for good."""
        return isinstance(self.store, embank.Checkpoint)

    @property
    def requires_grad(self) -> bool:
        """Whether any of its tables is trained."""
        return any(handle.requires_grad for handle in self.handles.values())

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value and self.is_read_only:
            cause = "a layer on a checkpoint is frozen. To train it, copy it with store.load"
            raise table_error(next(iter(self.tables)), cause)
        for handle in self.handles.values():
            handle.requires_grad_(value)

    def requires_grad_(self: LayerT, requires_grad: bool = True) -> LayerT:
        self.requires_grad = requires_grad
        return super().requires_grad_(requires_grad)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _UNSUPPORTED and value not in (None, False):
            cause = f"embank has no {name}. Leave this layer in torch, with convert's exclude"
            raise table_error(next(iter(self.tables)), cause)
        if name == "weight" and "_is_replica" not in vars(self):
            self._set_weight(value)
        else:
            super().__setattr__(name, value)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if name == "weight" or any(
            param is each for each in vars(self).get("handles", {}).values()
        ):
            raise _replaced(next(iter(self.tables)))
        super().register_parameter(name, param)

    def __delattr__(self, name: str) -> None:
        if name in self._parameter_names.values():
            raise _replaced(next(iter(self.tables)))
        super().__delattr__(name)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            return self._weight()
        return super().__getattr__(name)

    def _weight(self) -> TableHandle:
        raise AttributeError(
            f"embank's {type(self).__name__} has no weight, which takes one table with a "
            "vocabulary_size. Read rows by calling the layer, set them with its table's assign(), "
            "and freeze them with the layer's requires_grad_(False)"
        )

    def _set_weight(self, value: Any) -> None:
        raise table_error(
            next(iter(self.tables)),
            "its weight is in the store, and cannot be replaced. Set rows with "
            "layer.weight.data.copy_(matrix) or table.assign, and tie a head with "
            "head.weight = layer.weight",
        )

    def _join_process(self) -> None:
        hook_optimizers()
        hook_tied_modules()
        _ALL.add(self)

    def _apply(
        self: LayerT, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> LayerT:
        for handle in self.handles.values():
            handle.move(fn)
        # torch would replace a handle by a plain parameter on the way to some devices.
        parameters = self._parameters
        self._parameters = {k: v for k, v in parameters.items() if type(v) is not TableHandle}
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            parameters.update(self._parameters)
            self._parameters = parameters
        return self

    @property
    def _placement(self) -> torch.Tensor:
        """An empty tensor with the layer's device and dtype."""
        return next(iter(self.handles.values())).empty

    def _output_device(self, ids: Any) -> torch.device:
        """The layer's device if it was moved, or else that of the ids."""
        placement = self._placement
        # DataParallel's copies of a module all keep the original's handles.
        moved = not placement.is_cpu and "_is_replica" not in vars(self)
        return placement.device if moved or not isinstance(ids, torch.Tensor) else ids.device

    def _trained_handles(self) -> list[TableHandle]:
        """Refuses a parameter that was swapped for a tensor, which the lookup would ignore."""
        for table, name in self._parameter_names.items():
            handle = self.handles[table]
            if self._parameters.get(name) is not handle and "_is_replica" not in vars(self):
                raise _replaced(table)
            if (view := handle.rows_view).stale_at or view.lent:
                view.check()
        if not torch.is_grad_enabled():
            return []
        with torch._C.DisableTorchFunctionSubclass():
            return [handle for handle in self.handles.values() if handle.requires_grad]

    def _paddings(self) -> dict[str, set[int | None]]:
        """For each table, the ids that it reads as zeros. None stands for a read with none."""
        raise NotImplementedError

    def _note_paddings(self, changed: Container[str]) -> None:
        """`changed` has the tables that it has created, or has stated options for."""
        for table, paddings in self._paddings().items():
            note_paddings(self.store, table, paddings, layer=self, now=table in changed)

    def _spec(self, table: str) -> TableSpec:
        """The table's spec as of the client's latest call, which costs no round trip."""
        return known_tables(reader_of(self.store))[table].spec

    def _outputs(
        self,
        reads: list[Read],
        pulled: Answers,
        device: torch.device,
        trained: list[TableHandle],
        layers: "list[Layer] | None" = None,
    ) -> list[torch.Tensor]:
        """The output of each read, from the pull that answered them all.

        If this layer has pulled for several layers, `layers` names the one of each read.
        """
        matrices, features, version = pulled
        dtype = self._placement.dtype
        converted = dtype is not torch.float32 or device != CPU
        outputs: list[torch.Tensor] = []
        sources = []
        for index, read in enumerate(reads):
            rows, layer = matrices[index], self if layers is None else layers[index]
            sources.append((layer.handles[read.table], read.lookup, features[index]))
            if type(rows) is np.ndarray:
                rows = torch.from_numpy(rows)
            if converted:
                rows = rows.to(device, dtype if read.finish is None else torch.float32)
            if read.blank is not None:
                rows.masked_fill_((read.lookup.ids == read.blank).to(device).unsqueeze(-1), 0)
            outputs.append(rows)
        if trained:
            outputs = list(watch(outputs, sources, trained, version, id(self)))
        for index, read in enumerate(reads):
            if read.finish is not None:
                outputs[index] = read.finish(outputs[index]).to(dtype)
        return outputs

    def _prefetch(self, reads: list[Read]) -> None:
        reader = reader_of(self.store)
        prefetches_of(reader).start(reader, reads)

    def _pull(self, reads: list[Read], trains: bool) -> Answers:
        reader = reader_of(self.store)
        try:
            return prefetches_of(reader).take(reads) or pull_reads(reader, reads, trains)
        except embank.InvalidArgumentError:
            for read in reads:
                if read.unchecked is not None:
                    read.unchecked.check_offsets(read.table)  # Its message uses torch's terms.
            raise


def _replaced(table: str) -> Exception:
    return table_error(
        table,
        "its parameter cannot be replaced, as functional_call, pruning and parametrizations do, "
        "since its rows are in the store. Use embank.torch.to_torch",
    )


def by_parameter_name(tables: Iterable[embank.Table]) -> dict[str, embank.Table]:
    named: dict[str, embank.Table] = {}
    for table in tables:
        name = f"{table.name.replace('.', '_')}_weight"  # A dot would mean a submodule.
        while name in named:
            name += "_"
        named[name] = table
    return named


def layers_of(model: torch.nn.Module) -> list[Layer]:
    return [module for module in model.modules() if isinstance(module, Layer)]


def layers_on(store: embank.Store) -> list[Layer]:
    """Those that this process has built, and that still exist."""
    return [layer for layer in list(_ALL) if layer.store is store]


def trainable_layers_of(model: torch.nn.Module) -> list[Layer]:
    return [layer for layer in layers_of(model) if not layer.is_read_only]

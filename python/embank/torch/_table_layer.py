"""What `Embedding` and `EmbeddingBag` share: one table, its padding and its weight."""

from typing import Any

import torch

from embank._known_tables import known_tables
from embank._layer_tables import Source, asks_for_change, layer_source, open_table, reader_of
from embank.torch._inputs import padding_id, table_error
from embank.torch._joint_pulls import note_edit, pull_jointly
from embank.torch._layer import CPU, Layer, store_side
from embank.torch._parameter.dispatch import never_compiled
from embank.torch._parameter.handle import TableHandle
from embank.torch._reads import Read
from embank.torch._tracing import refuse_tracing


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
        is_changed = asks_for_change(store, name, table_options)
        table = open_table(store, name, dim, combiner, table_options)
        # Tools expect a parameter's name to be an attribute, and only a matrix is a `weight`.
        is_matrix = known_tables(reader_of(store))[name].spec.vocabulary_size is not None
        super().__init__(store, {"weight" if is_matrix else "rows": table})
        self.table = table
        self.padding_idx = padding_idx
        self.embedding_dim = self.dims[name]
        self._blank_padding = True  # Or else the table has the padding's own row, as torch has.
        self._note_paddings([name] if is_changed else [])

    @property
    def num_embeddings(self) -> int | None:
        """The table's `vocabulary_size`."""
        return self._spec(self.table.name).vocabulary_size

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "padding_idx":
            value = padding_id(value, self.num_embeddings, self.table.name)
        elif name == "num_embeddings":
            if value != self.num_embeddings:
                cause = "num_embeddings is its vocabulary_size, which table.alter changes"
                raise table_error(self.table.name, cause)
            return
        note_edit(self)
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """As torch's layers do, unless the table still has just its initial rows."""
        if not len(self.table):
            return
        if self.num_embeddings is None:
            cause = "to start it afresh, remove it with store.drop_table and make the layer again"
            raise table_error(self.table.name, cause)
        torch.nn.init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.data[self.padding_idx] = 0

    @never_compiled
    def prefetch(self, *args: Any, **kwargs: Any) -> None:
        """Starts the pull for a later call with equal arguments, which gets the rows of now."""
        self._prefetch([self._read(CPU, *args, **kwargs)])

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table.name!r}, {self.embedding_dim}{padding}"

    def _weight(self) -> TableHandle:
        if "table" not in vars(self) or self.num_embeddings is None:
            return super()._weight()
        return self.handles[self.table.name]

    def _set_weight(self, value: Any) -> None:
        """Another layer's weight ties the two, and this one leaves its own table."""
        old = self.table.name
        fits = type(value) is TableHandle and value.empty.shape[1] == self.embedding_dim
        if not fits or value.source is not self.store:
            return super()._set_weight(value)
        name, self.table = self._parameter_names[old], self.store.table(value.table)
        self.tables, self.dims = {value.table: self.table}, {value.table: self.embedding_dim}
        self.handles, self._parameter_names = {value.table: value}, {value.table: name}
        self._parameters[name] = value
        return None

    def _paddings(self) -> dict[str, set[int | None]]:
        return {self.table.name: {self.padding_idx if self._blank_padding else None}}

    def _read(self, side: torch.device, *args: Any, **kwargs: Any) -> Read:
        raise NotImplementedError

    def _forward(self, *arguments: Any) -> torch.Tensor:
        refuse_tracing(self.table.name)
        device, trained = self._output_device(arguments[0]), self._trained_handles()
        side = store_side(device)
        if side is not CPU or (guess := pull_jointly(self, arguments)) is None:
            reads = [self._read(side, *arguments)]
            return self._outputs(reads, self._pull(reads, bool(trained)), device, trained)[0]
        if trained and (output := guess.output_to_train(trained[0])) is not None:
            return output
        return self._outputs([guess.read], guess.answers(), device, trained)[0]

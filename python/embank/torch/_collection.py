"""Many features on many tables, served by one pull."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

import embank
from embank._known_tables import KnownTables, known_tables
from embank._layer_tables import Source, asks_for_change, layer_source, open_table, reader_of
from embank._pretrained import note_reader
from embank.torch._converting.pretrained import Pretrained, copy_tables
from embank.torch._feature import Feature, read_feature, values_by_feature
from embank.torch._inputs import padding_id, table_error
from embank.torch._jagged import Jagged
from embank.torch._layer import CPU, Layer, by_parameter_name, store_side
from embank.torch._parameter.dispatch import never_compiled
from embank.torch._pooling import MODES
from embank.torch._reads import Read
from embank.torch._tracing import refuse_tracing

_Features = Mapping[str, str | Feature] | None


class EmbeddingCollection(Layer):
    """Looks up many features in one round trip, and creates their tables if need be.

    `tables` gives each name a dim, or a dict of arguments for `store.create_table`, which override
    the other keywords. `features` gives each name a `Feature`, or just a table's name. By default
    each table has one feature, of its own name. On a checkpoint, the collection is frozen.
    """

    def __init__(
        self,
        store: Source,
        tables: Mapping[str, int | Mapping[str, Any]],
        features: _Features = None,
        **table_options: Any,
    ) -> None:
        store = layer_source(store)
        _require_tables(tables, "a dim or a dict of options")
        options = {}
        for name, own in tables.items():
            options[name] = {**table_options, **(own if isinstance(own, Mapping) else {"dim": own})}
            if "dim" not in options[name]:
                raise table_error(name, "its options lack a dim")
        sizes = {name: each.get("vocabulary_size") for name, each in options.items()}
        chosen = _features(features, sizes)  # It refuses bad features before any change.
        changed = [name for name in options if asks_for_change(store, name, options[name])]
        opened = [
            open_table(store, name, each.pop("dim"), _combiner(name, chosen), each)
            for name, each in options.items()
        ]
        super().__init__(store, by_parameter_name(opened))
        sizes = {name: self._spec(name).vocabulary_size for name in options}
        self.features = _features(features, sizes)
        self._note_paddings(changed)

    @classmethod
    def from_pretrained(
        cls,
        store: Source,
        embeddings: Mapping[str, Any],
        features: _Features = None,
        freeze: bool = True,
        *,
        reuse: bool = False,
        **table_options: Any,
    ) -> EmbeddingCollection:
        """A collection with a table for each matrix of `embeddings`. As in torch, it starts frozen.

        Copying and `reuse` are as for `convert`.
        """
        _require_tables(embeddings, "a matrix")
        chosen = _features(features, dict.fromkeys(embeddings))
        sources = {
            name: Pretrained(name, matrix, _combiner(name, chosen), table_options, frozen=freeze)
            for name, matrix in embeddings.items()
        }
        chosen = _features(features, {n: each.vocabulary_size for n, each in sources.items()})
        copy_tables(store, list(sources.values()), reuse=reuse)
        tables = {n: {"dim": each.dim, **each.options} for n, each in sources.items()}
        collection = next(iter(sources.values())).match_placement(cls(store, tables, chosen))
        for source in sources.values():
            note_reader(store, source, collection)
        return collection.requires_grad_(not freeze)

    @never_compiled
    def forward(self, inputs: Any) -> dict[str, torch.Tensor]:
        """The output of each feature that `inputs` holds, in the order of `features`.

        `inputs` is a KeyedJaggedTensor, or a dict by feature of ids, `embank.Bags`, JaggedTensors,
        or tuples of `EmbeddingBag`'s arguments.
        """
        refuse_tracing(next(iter(self.tables)))
        values = values_by_feature(self.features, inputs)
        first = next(iter(values.values()))
        device = self._output_device(first.ids if isinstance(first, Jagged) else first)
        trained = self._trained_handles()
        while True:
            known = known_tables(reader_of(self.store))
            reads = self._reads(values, store_side(device), known)
            pulled = self._pull(reads, bool(trained))
            # The pull may have been the first call to hear that a combiner was altered.
            now = known_tables(reader_of(self.store))
            if now is known or _combiners(reads, now) == _combiners(reads, known):
                return dict(zip(values, self._outputs(reads, pulled, device, trained), strict=True))

    @never_compiled
    def prefetch(self, inputs: Any) -> None:
        """Starts the pull for a later call with equal inputs, which gets the rows of now."""
        values = values_by_feature(self.features, inputs)
        self._prefetch(self._reads(values, CPU, known_tables(reader_of(self.store))))

    def extra_repr(self) -> str:
        return f"tables={self.dims}, features={list(self.features)}"

    def _paddings(self) -> dict[str, set[int | None]]:
        features = self.features.values()
        return {t: {each.padding_idx for each in features if each.table == t} for t in self.tables}

    def _reads(self, values: dict[str, Any], side: torch.device, known: KnownTables) -> list[Read]:
        reads = []
        features = self.features
        for name, value in values.items():
            feature = features[name]
            combiner = known[feature.table].spec.combiner
            try:
                reads.append(read_feature(feature, value, combiner, side))
            except embank.InvalidArgumentError as error:
                raise embank.InvalidArgumentError(f"feature {name!r}, {error}") from None
        return reads


def _combiners(reads: list[Read], known: KnownTables) -> list[str]:
    return [known[read.table].spec.combiner for read in reads]


def _require_tables(tables: Any, entry: str) -> None:
    if not isinstance(tables, Mapping) or not tables:
        raise embank.InvalidArgumentError(
            f"the tables must be a dict that gives at least one name {entry}"
        )


def _features(given: _Features, vocabulary_sizes: dict[str, int | None]) -> dict[str, Feature]:
    if given is None:
        return {table: Feature(table) for table in vocabulary_sizes}
    if not isinstance(given, Mapping) or not given:
        raise embank.InvalidArgumentError(
            "the features must be a dict that gives at least one name a Feature or a table's name"
        )
    features = {}
    for name, entry in given.items():
        feature = Feature(entry) if isinstance(entry, str) else entry
        if not isinstance(feature, Feature) or feature.table not in vocabulary_sizes:
            raise embank.InvalidArgumentError(
                f"feature {name!r} must be a Feature of one of the tables "
                f"{list(vocabulary_sizes)}, or that table's name, not {entry!r}"
            )
        padding = padding_id(feature.padding_idx, vocabulary_sizes[feature.table], feature.table)
        features[name] = dataclasses.replace(feature, padding_idx=padding)
    return features


def _combiner(table: str, features: dict[str, Feature]) -> str | None:
    modes = (feature.mode for feature in features.values() if feature.table == table)
    return next((str(mode) for mode in modes if mode in MODES), None)

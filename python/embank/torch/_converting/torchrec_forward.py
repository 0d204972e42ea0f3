"""The forward passes of TorchRec's collections, with one pull for all their tables."""

from __future__ import annotations

import abc
import importlib
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import fx, nn

import embank
from embank.torch._embedding import Embedding
from embank.torch._embedding_bag import EmbeddingBag
from embank.torch._inputs import BagInput
from embank.torch._jagged import Jagged, is_keyed_jagged_tensor, split_by_key
from embank.torch._layer import CPU, Layer, store_side
from embank.torch._parameter.dispatch import never_compiled
from embank.torch._reads import Read, read_bags, read_rows
from embank.torch._tracing import refuse_tracing

_PIPELINES = "torchrec.distributed.train_pipeline"
_TENSORS = "torchrec.sparse.jagged_tensor"


class _Use(NamedTuple):
    """One feature on one table. A collection has an output for each."""

    layer: Any
    feature: str
    joins: bool  # Otherwise the layer is called on its own, as TorchRec calls it.


class OnePull(abc.ABC):
    """The base of the classes that go in front of TorchRec's. They add no state to its own.

    An object's class can change only to one of the same layout, and TorchRec's derive from ABC.
    """

    _layers_name: ClassVar[str]
    _configs_name: ClassVar[str]
    _device: torch.device | str
    _feature_names: list[list[str]]

    @classmethod
    def tables_of(cls, collection: Any) -> list[tuple[Any, nn.Module]]:
        """The config and the layer of each table, whether `collection` is converted or not."""
        configs, layers = vars(collection)[cls._configs_name], getattr(collection, cls._layers_name)
        return [(config, layers[config.name]) for config in configs]

    @property
    def device(self) -> torch.device | str:
        """As in TorchRec, but a collection that was made on the meta device has left it."""
        if not self._was_on_meta():
            return self._device
        weights = getattr(self, self._layers_name).parameters()
        return next((each.device for each in weights if not each.is_meta), self._device)

    def reset_parameters(self) -> None:
        """As in TorchRec, it does nothing for a collection that was made on the meta device."""
        if not self._was_on_meta():
            super().reset_parameters()  # type: ignore[misc]

    def __getattr__(self, name: str) -> Any:
        # Only a sharder asks for this. It would make tables of its own, and leave ours untrained.
        if name == "_torchrec_data_parallel_skip_grad_sync":
            raise embank.InvalidArgumentError(
                "TorchRec cannot shard a converted collection, whose rows are in the store. "
                "Convert the whole model, with the modules that wrap the collection"
            )
        return super().__getattr__(name)  # type: ignore[misc]

    @never_compiled
    def forward(self, features: Any) -> Any:
        """TorchRec's own output for its `KeyedJaggedTensor`."""
        if isinstance(features, fx.Proxy) and type(features.tracer).__module__.startswith(
            _PIPELINES
        ):
            # A pipeline traces the model only to find sharded modules, and then runs the model.
            tracer = cast(fx.Tracer, features.tracer)
            path = tracer.path_of_module(cast(nn.Module, self))
            return tracer.create_proxy("call_module", path, (features,), {})
        return self._output(self._as_keyed(features))

    @never_compiled
    def prefetch(self, features: Any) -> None:
        """Starts the pull for a later call with equal features, which gets the rows of now."""
        uses = [use for use in self._uses() if use.joins]
        if uses:
            bags = self._bags(self._as_keyed(features), uses, CPU)
            uses[0].layer._prefetch([self._read(use.layer, bags[use.feature]) for use in uses])

    def _as_keyed(self, features: Any) -> Any:
        refuse_tracing(next(iter(getattr(self, self._layers_name))))  # A tracer's batch is a proxy.
        if is_keyed_jagged_tensor(features):
            return features
        batch = importlib.import_module("torchrec.sparse.tensor_dict").maybe_td_to_kjt(features)
        if not is_keyed_jagged_tensor(batch):
            raise embank.InvalidArgumentError(
                f"the features must be a KeyedJaggedTensor, not a {type(features).__name__}"
            )
        return batch

    def _was_on_meta(self) -> bool:
        return torch.device(self._device).type == "meta"

    def _uses(self) -> list[_Use]:
        uses, store = [], None
        layers = getattr(self, self._layers_name).values()
        for layer, features in zip(layers, self._feature_names, strict=True):
            joins = self._is_plain(layer) and not _is_intercepted(layer)
            if joins:
                store = layer.store if store is None else store
                joins = layer.store is store
            uses += [_Use(layer, feature, joins) for feature in features]
        return uses

    def _bags(self, batch: Any, uses: list[_Use], side: torch.device) -> dict[str, Jagged]:
        wanted = {use.feature for use in uses}
        bags = split_by_key(batch, wanted, copy_to=side)
        if len(bags) < len(wanted):
            raise embank.InvalidArgumentError(
                f"the KeyedJaggedTensor lacks the features {sorted(wanted - set(bags))}: "
                f"its keys are {list(batch.keys())}"
            )
        return bags

    def _look_up(self, batch: Any) -> list[tuple[torch.Tensor, Jagged]]:
        """The float32 rows of each use, and the bags that they are for."""
        uses, ids = self._uses(), batch.values()
        joined = [use for use in uses if use.joins]
        device = joined[0].layer._output_device(ids) if joined else ids.device
        bags = self._bags(batch, uses, store_side(device))
        reads = [self._read(use.layer, bags[use.feature]) for use in joined]
        outputs = iter(_pull_together([use.layer for use in joined], reads, device))
        results = []
        for layer, feature, joins in uses:
            rows = next(outputs) if joins else self._call(layer, bags[feature], ids.device)
            results.append((rows if rows.dtype is torch.float32 else rows.float(), bags[feature]))
        return results

    @abc.abstractmethod
    def _output(self, batch: Any) -> Any:
        """What `forward` gives."""

    @abc.abstractmethod
    def _is_plain(self, layer: nn.Module) -> bool:
        """Whether it is a layer of ours, set up as TorchRec sets up its own."""

    @abc.abstractmethod
    def _read(self, layer: Any, bags: Jagged) -> Read:
        """The part of the pull for a layer that joins it."""

    @abc.abstractmethod
    def _call(self, layer: nn.Module, bags: Jagged, device: torch.device) -> Any:
        """The output of a layer that does not."""


class PooledPull(OnePull):
    """For an `EmbeddingBagCollection`, which gives a `KeyedTensor`."""

    _layers_name, _configs_name = "embedding_bags", "_embedding_bag_configs"
    _is_weighted: bool
    _embedding_names: list[str]
    _lengths_per_embedding: list[int]

    def _output(self, batch: Any) -> Any:
        pooled = []
        for rows, bags in self._look_up(batch):
            examples = bags.bag_of_each_example
            pooled.append(
                rows if examples is None else rows.index_select(0, examples.to(rows.device))
            )
        return importlib.import_module(_TENSORS).KeyedTensor(
            keys=self._embedding_names,
            values=torch.cat(pooled, dim=1),
            length_per_key=self._lengths_per_embedding,
        )

    def _is_plain(self, layer: nn.Module) -> bool:
        return type(layer) is EmbeddingBag and layer.include_last_offset

    def _read(self, layer: Any, bags: Jagged) -> Read:
        if bags.has_one_id_each and not self._is_weighted and layer.padding_idx is None:
            return read_rows(layer.table.name, bags.ids, None)  # They cost less than bags.
        given = BagInput(bags.ids, bags.offsets, self._weights(bags, bags.ids.device))
        return read_bags(layer.table.name, given, layer.mode, layer.padding_idx)

    def _call(self, layer: nn.Module, bags: Jagged, device: torch.device) -> Any:
        ids, offsets = bags.ids.to(device), bags.offsets.to(device)
        return layer(input=ids, offsets=offsets, per_sample_weights=self._weights(bags, device))

    def _weights(self, bags: Jagged, device: torch.device) -> Any:
        if not self._is_weighted:
            return None
        if bags.weights is None:
            raise embank.InvalidArgumentError(
                "the collection is weighted, but the KeyedJaggedTensor has no weights"
            )
        return bags.weights.to(device)


class SequencePull(OnePull):
    """For an `EmbeddingCollection`, which gives a `JaggedTensor` for each feature."""

    _layers_name, _configs_name = "embeddings", "_embedding_configs"
    _need_indices: bool
    _embedding_names_by_table: list[list[str]]

    def _output(self, batch: Any) -> dict[str, Any]:
        jagged = importlib.import_module(_TENSORS).JaggedTensor
        names = (name for names in self._embedding_names_by_table for name in names)
        lengths, ids = batch.lengths(), batch.values()
        return {
            name: jagged(
                values=rows,
                lengths=bags.offsets.diff().to(lengths),
                weights=bags.ids.to(ids, copy=True) if self._need_indices else None,
            )
            for name, (rows, bags) in zip(names, self._look_up(batch), strict=True)
        }

    def _is_plain(self, layer: nn.Module) -> bool:
        return type(layer) is Embedding and layer.max_sequence_length is None

    def _read(self, layer: Any, bags: Jagged) -> Read:
        return read_rows(layer.table.name, bags.ids, layer.padding_idx, layer._blank_padding)

    def _call(self, layer: nn.Module, bags: Jagged, device: torch.device) -> Any:
        return layer(input=bags.ids.to(device))


def _is_intercepted(layer: nn.Module) -> bool:
    """Whether code of the user's expects to run when the layer is called."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or "forward" in vars(layer)
    )


def _pull_together(
    layers: list[Layer], reads: list[Read], device: torch.device
) -> list[torch.Tensor]:
    """The output of each layer for its read, in the widest of their dtypes."""
    if not layers:
        return []
    widest = max(layers, key=lambda layer: layer._placement.dtype.itemsize)
    trained = list({id(h): h for each in layers for h in each._trained_handles()}.values())
    return widest._outputs(reads, widest._pull(reads, bool(trained)), device, trained, layers)

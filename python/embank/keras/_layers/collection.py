"""The layer that serves many features in one round trip."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

import embank
from embank._layer_tables import Source
from embank.keras._config import FeatureConfig
from embank.keras._host import Tensor
from embank.keras._layers import features as _features
from embank.keras._layers.base import Layer
from embank.keras._saving.configs import rebuild


@keras.saving.register_keras_serializable("embank")
class EmbeddingCollection(Layer):
    """Maps features, a dict or a list of `FeatureConfig`, onto their tables.

    It takes ids as a dict by feature name, or a list in the features' order, and gives its outputs
    in the same way. `optimizer` and `learning_rate` are for the tables that have no optimizer of
    their own. Other keywords are those of any Keras layer.
    """

    def __init__(
        self,
        store: Source,
        features: Mapping[str, FeatureConfig] | Sequence[FeatureConfig],
        optimizer: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(store, _named(features), optimizer=optimizer, **options)

    @property
    def tables(self) -> dict[str, embank.Table]:
        return {name: buffer.table for name, buffer in self._tables.buffers.items()}

    def call(self, inputs: Any, weights: Any = None) -> Any:
        outputs = self._look_up(self._in_order(inputs, "ids"), self._weights_in_order(weights))
        return self._like(inputs, outputs)

    def compute_output_spec(self, inputs: Any, weights: Any = None) -> Any:
        return self._map(inputs, functools.partial(_features.output_spec, dtype=self.output_dtype))

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        return self._map(inputs, _features.mask)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "EmbeddingCollection":
        store, features, options = rebuild(config)
        layer = cls(store, features, **options)
        layer._descend_from(config)
        return layer

    @property
    def _names(self) -> list[str | None]:
        return [feature.name for feature in self._tables.features]

    def _map(self, inputs: Any, function: Callable[..., Any]) -> Any:
        ids = self._in_order(inputs, "ids")
        return self._like(inputs, list(map(function, self._tables.features, ids)))

    def _like(self, inputs: Any, outputs: list[Any]) -> Any:
        if isinstance(inputs, Mapping):
            return dict(zip(self._names, outputs, strict=True))
        return tuple(outputs) if isinstance(inputs, tuple) else outputs

    def _in_order(self, given: Any, what: str) -> list[Tensor]:
        """A dict may hold more than the features, such as a batch's dense inputs."""
        names = self._names
        if isinstance(given, Mapping):
            if missing := [name for name in names if given.get(name) is None]:
                raise embank.InvalidArgumentError(
                    f"there are no {what} for the features {missing}, only for {list(given)}"
                )
            return [given[name] for name in names]
        if not isinstance(given, list | tuple) or len(given) != len(names):
            raise embank.InvalidArgumentError(
                f"the {what} must be a dict or a list with an entry for each of {names}"
            )
        return list(given)

    def _weights_in_order(self, weights: Any) -> list[Tensor | None]:
        names = self._names
        if weights is None:
            return [None] * len(names)
        if not isinstance(weights, Mapping):
            return self._in_order(weights, "weights")
        if unknown := [name for name in weights if name not in names]:
            raise embank.InvalidArgumentError(
                f"there are weights for {unknown}, but the features are {names}"
            )
        return [weights.get(name) for name in names]


def _named(features: Any) -> list[FeatureConfig]:
    """A feature goes by its key, or else its name, or else `feature_<i>`."""
    keyed = isinstance(features, Mapping)
    listed = list(features.values()) if keyed else features
    if not (
        isinstance(listed, list | tuple)
        and listed
        and all(isinstance(feature, FeatureConfig) for feature in listed)
    ):
        raise embank.InvalidArgumentError(
            f"features must be a dict or a list of embank.keras.FeatureConfig, not {features!r}"
        )
    names = list(features) if keyed else [f.name or f"feature_{i}" for i, f in enumerate(listed)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise embank.InvalidArgumentError(f"two features have the name {repeated[0]!r}")
    return [dataclasses.replace(f, name=name) for f, name in zip(listed, names, strict=True)]

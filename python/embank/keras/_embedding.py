"""The layers that read one table."""

from typing import Any

import keras

import embank
from embank._layer_tables import Source
from embank.keras import _features
from embank.keras._config import FeatureConfig, TableConfig
from embank.keras._host import Tensor
from embank.keras._layer import Layer
from embank.keras._saving import rebuild


@keras.saving.register_keras_serializable("embank")
class Embedding(Layer):
    """Looks up a row for each id, in the table `name`, which it creates if need be.

    Ids are dense, ragged or sparse. With a `combiner`, their last axis is pooled, and the call
    takes weights. `FeatureConfig` describes `max_sequence_length`, `padding_id` and `mask_zero`,
    and `TableConfig` the other keywords. `layer_name` is the name that Keras knows the layer by.
    On a checkpoint, the layer is frozen.
    """

    def __init__(
        self,
        store: Source,
        name: str,
        dim: int,
        *,
        combiner: str | None = None,
        max_sequence_length: int = 0,
        padding_id: int | None = None,
        mask_zero: bool = False,
        dtype: Any = None,
        trainable: bool = True,
        activity_regularizer: Any = None,
        layer_name: str | None = None,
        **table_options: Any,
    ) -> None:
        feature = FeatureConfig(
            TableConfig(name=name, dim=dim, combiner=combiner, **table_options),
            max_sequence_length,
            pooled=combiner is not None,
            padding_id=padding_id,
            mask_zero=mask_zero,
        )
        super().__init__(
            store,
            [feature],
            dtype=dtype,
            trainable=trainable,
            activity_regularizer=activity_regularizer,
            name=layer_name,
        )

    @property
    def table(self) -> embank.Table:
        (buffer,) = self._tables.buffers.values()
        return buffer.table

    @property
    def _feature(self) -> FeatureConfig:
        return self._tables.features[0]

    def call(self, inputs: Tensor, weights: Tensor | None = None) -> Tensor:
        return self._look_up([inputs], [weights])[0]

    def compute_output_shape(self, inputs_shape: Any) -> tuple[int | None, ...]:
        return _features.output_shape(self._feature, inputs_shape, bool(self._feature.pooled))

    def compute_output_spec(self, inputs: Tensor, weights: Tensor | None = None) -> Tensor:
        return _features.output_spec(self._feature, inputs, self.output_dtype)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None = None) -> Tensor | None:
        return _features.mask(self._feature, inputs)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Embedding":
        store, features, options = rebuild(config)
        layer: Embedding = cls.__new__(cls)
        Layer.__init__(layer, store, features, **options)
        return layer


@keras.saving.register_keras_serializable("embank")
class EmbeddingBag(Embedding):
    """An `Embedding` that pools by `mode`, which is "sum", "mean" or "sqrtn"."""

    def __init__(
        self, store: Source, name: str, dim: int, *, mode: str = "mean", **options: Any
    ) -> None:
        super().__init__(store, name, dim, **{"combiner": mode, **options})

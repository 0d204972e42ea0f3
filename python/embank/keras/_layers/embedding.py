"""The layers that read one table."""

from typing import Any

import keras
import numpy as np

import embank
from embank._arrays import Owner
from embank._layer_tables import Source, layer_source
from embank._pretrained import Pretrained, copy_tables
from embank.keras._config import FeatureConfig, TableConfig
from embank.keras._host import Tensor
from embank.keras._layers import features as _features
from embank.keras._layers.base import Layer
from embank.keras._layers.matrix import Matrix
from embank.keras._saving.configs import rebuild
from embank.keras._saving.files import write_config
from embank.keras._translation import as_initializer, as_optimizer
from embank.keras._weights.anchor import WITHOUT_REGULARIZER


@keras.saving.register_keras_serializable("embank")
class Embedding(Layer):
    """Looks up a row for each id, in the table `name`, which it creates if need be.

    Ids are dense, ragged or sparse. With a `combiner`, their last axis is pooled, and the call
    takes weights. `FeatureConfig` describes `max_sequence_length`, `padding_id` and `mask_zero`,
    and `TableConfig` the other keywords. `layer_name` is the name that Keras knows the layer by.
    A new table starts from the matrix `weights`, if given. On a checkpoint, the layer is frozen.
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
        weights: Any = None,
        reuse: bool = False,
        **options: Any,
    ) -> None:
        options = _without_keras_names(name, options)
        if weights is not None:
            (matrix,) = weights if isinstance(weights, list) and len(weights) == 1 else [weights]
            frozen = not trainable
            source = Pretrained(
                name, np.asarray(matrix), combiner, table_options(options), frozen=frozen
            )
            if source.dim != dim:
                raise Owner(name).error(f"the weights have {source.dim} columns, not {dim!r}")
            copy_tables(layer_source(store), [source], reuse=reuse)
        feature = FeatureConfig(
            TableConfig(name=name, dim=dim, combiner=combiner, **options),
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
    def input_dim(self) -> int | None:
        return self.table.spec.vocabulary_size

    @property
    def output_dim(self) -> int:
        return int(self._feature.table.dim)

    @property
    def mask_zero(self) -> bool:
        return self._feature.mask_zero

    @property
    def embeddings(self) -> Matrix:
        """The whole table, for a tied head or a look at the rows. It needs a `vocabulary_size`."""
        return Matrix(self._anchors[0], lambda ids: self._pull([ids])[0][0])

    @property
    def _embeddings(self) -> Any:
        """Keras's name for the weight."""
        return self._anchors[0]

    def _trackable_children(self, *args: Any, **options: Any) -> dict[str, Any]:
        """A `tf.train.Checkpoint` of a plain model has the matrix under Keras's name for it."""
        return {**super()._trackable_children(*args, **options), "_embeddings": self._embeddings}

    def _lookup_dependency(self, name: str, *args: Any, **options: Any) -> Any:
        if name == "_embeddings":
            return self._embeddings
        return super()._lookup_dependency(name, *args, **options)

    def enable_lora(self, *args: Any, **options: Any) -> None:
        raise Owner(self.table.name).error(
            "it takes no LoRA weights. Leave its layer out of convert with exclude="
        )

    def quantize(self, *args: Any, **options: Any) -> None:
        """`model.quantize` passes over a layer that raises this, with a warning."""
        raise NotImplementedError(
            f"table {self.table.name!r} is not quantized by Keras. Use table.alter(dtype=...)"
        )

    def get_weights(self) -> list[Any]:
        return [self.embeddings.numpy()]

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        write_config(store, self.get_config())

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
        layer._descend_from(config)
        return layer


@keras.saving.register_keras_serializable("embank")
class EmbeddingBag(Embedding):
    """An `Embedding` that pools by `mode`, which is "sum", "mean" or "sqrtn"."""

    def __init__(
        self, store: Source, name: str, dim: int, *, mode: str = "mean", **options: Any
    ) -> None:
        super().__init__(store, name, dim, **{"combiner": mode, **options})


def table_options(options: dict[str, Any]) -> dict[str, Any]:
    """A layer's options as `create_table` takes them."""
    translated = {
        "optimizer": as_optimizer(options.get("optimizer"))[0],
        "initializer": as_initializer(options.get("initializer")),
    }
    return {
        k: v for k, v in (options | translated).items() if k != "learning_rate" and v is not None
    }


def _without_keras_names(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Takes or refuses the keywords that only `keras.layers.Embedding` has."""
    options = dict(options)
    for option in "embeddings_regularizer", "embeddings_constraint":
        if options.pop(option, None) is not None:
            raise Owner(name).error(f"an {option} cannot reach its rows. {WITHOUT_REGULARIZER}")
    if (initializer := options.pop("embeddings_initializer", None)) is not None:
        options["initializer"] = keras.initializers.get(initializer)
    return options

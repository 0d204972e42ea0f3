"""What every layer shares: tables, their anchors, and the way from ids to outputs."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

import embank
from embank._arrays import Owner
from embank.keras._config import FeatureConfig
from embank.keras._features import request
from embank.keras._gradients import ANCHOR_SIZE
from embank.keras._host import Tensor
from embank.keras._saving import describe
from embank.keras._tables import Tables
from embank.keras._update import mark_anchor


class Layer(keras.layers.Layer):  # type: ignore[misc]
    """Its only weights are the anchors, which stay zero. The rows are in the store."""

    def __init__(
        self,
        store: embank.Store,
        features: Sequence[FeatureConfig],
        *,
        optimizer: Any = None,
        learning_rate: Any = None,
        dtype: Any = None,
        trainable: bool = True,
        **layer_options: Any,
    ) -> None:
        # Sequential casts its input to the dtype of its first layer, and floats would lose ids.
        super().__init__(dtype="int64", autocast=False, **layer_options)
        self.supports_jit = False  # XLA cannot call Python.
        policy = keras.dtype_policies.get(dtype)
        self.row_policy = policy.name
        self.output_dtype = policy.compute_dtype
        stored = "float32" if policy.variable_dtype == "float64" else policy.variable_dtype
        self.store = store
        self._tables = Tables(store, features, optimizer, learning_rate, stored)
        self._anchors = [
            self.add_weight(
                name=f"anchor_{number}",
                shape=(ANCHOR_SIZE,),
                initializer="zeros",
                dtype="float32",
                autocast=False,
            )
            for number in range(len(self._tables.buffers))
        ]
        self.trainable = trainable  # Only now does it reach the anchors.
        self.built = True

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.row_policy,
            "activity_regularizer": keras.regularizers.serialize(self.activity_regularizer),
            **describe(self._tables),
        }

    def _look_up(self, ids: Sequence[Tensor], weights: Sequence[Tensor | None]) -> list[Tensor]:
        """The output of each feature."""
        tables = self._tables
        owners = [
            Owner(table) if feature.name is None else Owner(feature.name, "feature")
            for feature, table in zip(tables.features, tables.feature_tables, strict=True)
        ]
        requests = list(map(request, tables.features, ids, weights, owners))
        wanted = [each.ids for each in requests]
        if self.trainable:
            anchors = [anchor.value for anchor in self._anchors]
            for anchor, buffer in zip(anchors, tables.buffers.values(), strict=True):
                mark_anchor(anchor, buffer)
            rows = tables.pull_to_train(wanted, anchors)
        else:
            rows, _ = tables.pull(wanted)
        return [
            tf.cast(each.arrange(matrix), self.output_dtype)
            for each, matrix in zip(requests, rows, strict=True)
        ]

"""What every layer shares: tables, their anchors, and the way from ids to outputs."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

import embank
from embank._arrays import Owner
from embank._layer_tables import Source, layer_source
from embank.keras._config import FeatureConfig
from embank.keras._host import Tensor
from embank.keras._layers.features import request
from embank.keras._layers.lookups import Lookups
from embank.keras._layers.tables import Defaults, Tables
from embank.keras._saving.configs import describe
from embank.keras._saving.files import read_entries, write_entries
from embank.keras._saving.sources import after_loading
from embank.keras._weights.anchor import Anchor
from embank.keras._weights.rows import Rows

_STORED_DTYPES = ("float32", "float16", "bfloat16")


class Layer(keras.layers.Layer):  # type: ignore[misc]
    """Its only weights are the anchors. The rows are in the store."""

    def __init__(
        self,
        store: Source,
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
        self.store = layer_source(store)
        stored = policy.name if policy.name in _STORED_DTYPES else None
        # The global policy says nothing about this table, unless the table is new.
        defaults = Defaults(optimizer, learning_rate, None if dtype is None else stored, stored)
        self._tables = Tables(self.store, features, defaults)
        self._lookups = Lookups(self._tables)
        with keras.name_scope(self.name, caller=self):
            self._anchors = [
                # Keras's name for the weight, by which an optimizer may be told to spare it decay.
                Anchor(
                    Rows(self.store, buffer, name in self._tables.renumbered),
                    f"embeddings_{number}" if number else "embeddings",
                )
                for number, (name, buffer) in enumerate(self._tables.buffers.items())
            ]
        self.trainable = trainable and not self._is_read_only  # Only now it reaches the anchors.
        self.built = True
        # A saved optimizer has state for each weight that was trainable, and loads only if it
        # finds them all.
        if trainable and self._is_read_only and after_loading(lambda: self._train_anchors(False)):
            self._train_anchors(True)

    @property
    def trainable(self) -> bool:
        """A layer on a checkpoint stays frozen, even if its whole model is made trainable."""
        return bool(self._trainable)

    @trainable.setter
    def trainable(self, value: bool) -> None:
        keras.layers.Layer.trainable.fset(self, value and not self._is_read_only)

    @property
    def _is_read_only(self) -> bool:
        return isinstance(self.store, embank.Checkpoint)

    def _train_anchors(self, trainable: bool) -> None:
        for anchor in self._anchors:
            anchor.trainable = trainable

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.row_policy,
            "activity_regularizer": keras.regularizers.serialize(self.activity_regularizer),
            **describe(self._tables),
        }

    def save_own_variables(self, store: Any) -> None:
        write_entries(store, [anchor.rows for anchor in self._anchors])

    def load_own_variables(self, store: Any) -> None:
        read_entries(store, [anchor.rows for anchor in self._anchors])

    def _descend_from(self, config: dict[str, Any]) -> None:
        for saved in config["tables"]:
            self._tables.buffers[saved["name"]].copy.descend_from(saved.get("copy_of", ""))

    def _pull(self, ids: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        # A graph may be called again after a thaw, so it takes frozen anchors too.
        is_eager = tf.executing_eagerly()
        anchors = {
            anchor.rows.table.name: anchor
            for anchor in self._anchors
            if not self._is_read_only and (anchor.trainable or not is_eager)
        }
        return self._lookups.pull(ids, anchors)

    def _look_up(self, ids: Sequence[Tensor], weights: Sequence[Tensor | None]) -> list[Tensor]:
        """The output of each feature."""
        tables = self._tables
        owners = [
            Owner(table) if feature.name is None else Owner(feature.name, "feature")
            for feature, table in zip(tables.features, tables.feature_tables, strict=True)
        ]
        requests = list(map(request, tables.features, ids, weights, owners))
        rows, combiners = self._pull([each.ids for each in requests])
        return [
            tf.cast(each.arrange(matrix, combiner), self.output_dtype)
            for each, matrix, combiner in zip(requests, rows, combiners, strict=True)
        ]

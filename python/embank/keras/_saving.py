"""A layer's config names its tables. Their rows and specs stay in the store."""

import contextvars
import dataclasses
import os
import uuid
import weakref
from typing import Any

import keras

import embank
from embank.keras._config import FOLLOW_OPTIMIZER, FeatureConfig, TableConfig
from embank.keras._tables import Tables

# A clone or a copy finds the store of its original by a random key. A file holds no address, so
# loading one never connects anywhere.
_keys: weakref.WeakKeyDictionary[embank.Store, str] = weakref.WeakKeyDictionary()
_store_to_load_into: contextvars.ContextVar[embank.Store | None] = contextvars.ContextVar(
    "store_to_load_into", default=None
)


def load_model(path: str | os.PathLike[str], store: embank.Store, **options: Any) -> Any:
    """`keras.saving.load_model`, for a model whose tables are in `store`."""
    token = _store_to_load_into.set(store)
    try:
        return keras.saving.load_model(path, **options)
    except TypeError as wrapper:
        # Keras buries the cause under the config of each enclosing layer.
        cause: BaseException | None = wrapper
        while cause is not None and not isinstance(cause, embank.Error):
            cause = cause.__context__
        if cause is None:
            raise
        raise cause from None
    finally:
        _store_to_load_into.reset(token)


def describe(tables: Tables) -> dict[str, Any]:
    features = list(zip(tables.features, tables.feature_tables, strict=True))
    combiners = {table: feature.table.combiner for feature, table in features}
    return {
        "store": _keys.setdefault(tables.store, uuid.uuid4().hex),
        "tables": [
            {
                "name": name,
                "dim": int(buffer.table.dim),
                "combiner": combiners[name],
                "lr": buffer.table.lr,
                "learning_rate": _describe_rate(buffer.learning_rate),
            }
            for name, buffer in tables.buffers.items()
        ],
        "features": [{**vars(feature), "table": table} for feature, table in features],
    }


def rebuild(config: dict[str, Any]) -> tuple[embank.Store, list[FeatureConfig], dict[str, Any]]:
    """The store, the features and the remaining options of a layer's config."""
    options = dict(config)
    key = options.pop("store")
    candidates = (store for store, its_key in list(_keys.items()) if its_key == key)
    if (store := _store_to_load_into.get() or next(candidates, None)) is None:
        raise embank.NotFoundError(
            "this model's tables are in a store: load it with embank.keras.load_model(path, store)"
        )
    tables = {saved["name"]: _table_config(store, saved) for saved in options.pop("tables")}
    features = [
        FeatureConfig(**{**saved, "table": tables[saved["table"]]})
        for saved in options.pop("features")
    ]
    return store, features, options


def _describe_rate(rate: Any) -> Any:
    if isinstance(rate, keras.optimizers.Optimizer):
        # An optimizer that has been built is the one that trains the model.
        return FOLLOW_OPTIMIZER if rate.built else float(rate.learning_rate)
    return keras.saving.serialize_keras_object(rate)


def _table_config(store: embank.Store, saved: dict[str, Any]) -> TableConfig:
    spec = store.table(saved["name"]).spec  # Raises, rather than create an untrained table.
    return TableConfig(
        spec.vocabulary_size,
        saved["dim"],
        spec.initializer,
        dataclasses.replace(spec.optimizer, lr=saved["lr"]),
        saved["combiner"],
        spec.name,
        learning_rate=keras.saving.deserialize_keras_object(saved["learning_rate"]),
        seed=spec.seed,
        dtype=spec.dtype,
        admit_after=spec.admit_after,
        max_pending=spec.max_pending,
        ttl_steps=spec.ttl_steps,
        max_rows=spec.max_rows,
    )

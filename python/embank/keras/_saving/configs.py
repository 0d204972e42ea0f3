"""A layer's config names its tables. Their rows and specs stay in the store."""

import dataclasses
from typing import Any

import keras

import embank
from embank._known_tables import known_tables
from embank._layer_tables import Source, layer_source, reader_of
from embank.keras._config import FOLLOW_OPTIMIZER, FeatureConfig, TableConfig
from embank.keras._layers.tables import Tables
from embank.keras._saving.sources import describe_source, find_source
from embank.keras._training.gradients import GradientBuffer


def describe(tables: Tables) -> dict[str, Any]:
    features = list(zip(tables.features, tables.feature_tables, strict=True))
    configs = {table: feature.table for feature, table in features}
    return {
        **describe_source(tables.store),
        "tables": [_describe_table(configs[name], each) for name, each in tables.buffers.items()],
        "features": [{**vars(feature), "table": table} for feature, table in features],
    }


def rebuild(config: dict[str, Any]) -> tuple[Source, list[FeatureConfig], dict[str, Any]]:
    """The store or checkpoint, the features and the remaining options of a layer's config."""
    options = dict(config)
    source = layer_source(find_source(options.pop("store"), options.pop("checkpoint", None)))
    tables = {saved["name"]: _table_config(source, saved) for saved in options.pop("tables")}
    features = [
        FeatureConfig(**{**saved, "table": tables[saved["table"]]})
        for saved in options.pop("features")
    ]
    return source, features, options


def _describe_table(config: TableConfig, buffer: GradientBuffer) -> dict[str, Any]:
    """The two rates are what the user gave, and "optimizer" is the one that they were meant for."""
    name = buffer.table.name
    table = known_tables(buffer.table.store)[name]
    rate = buffer.learning_rate if buffer.keeps_rate(table) else None
    return {
        "name": name,
        "copy_of": buffer.copy.key,
        "dim": int(config.dim),
        "combiner": config.combiner,
        "optimizer": table.optimizer,
        "lr": None if table.lr == table.spec.optimizer.lr else table.lr,
        "learning_rate": _describe_rate(rate),
    }


def _describe_rate(rate: Any) -> Any:
    if isinstance(rate, keras.optimizers.Optimizer):
        # An optimizer that has been built is the one that trains the model.
        return FOLLOW_OPTIMIZER if rate.built else float(rate.learning_rate)
    return keras.saving.serialize_keras_object(rate)


def _table_config(source: Source, saved: dict[str, Any]) -> TableConfig:
    name = saved["name"]
    try:
        source.table(name)
    except embank.NotFoundError as error:  # A layer would create an untrained table.
        raise embank.NotFoundError(
            f"{error}. Load the model onto the store that it was trained with. For a file that "
            "brings its rows, give fit the callback embank.keras.Checkpoints(include_rows=True)"
        ) from None
    table = known_tables(reader_of(source))[name]
    # The dtype overrides the layer's, since the table may have been altered.
    config = TableConfig(dim=saved["dim"], combiner=saved["combiner"], name=name, dtype=None)
    if not (table.follows_trainer or table.takes_rate_for(saved.get("optimizer"))):
        return config
    config.learning_rate = keras.saving.deserialize_keras_object(saved["learning_rate"])
    # A file that names no optimizer has the default rate even if its user gave none.
    is_given = saved["lr"] is not None and ("optimizer" in saved or saved["lr"] != embank.SGD().lr)
    if is_given and saved["lr"] != table.lr and not table.spec.imported:
        config.optimizer = dataclasses.replace(table.spec.optimizer, lr=saved["lr"])
    return config

"""Turns a model's `keras.layers.Embedding` layers into embank's, where they stand."""

from collections.abc import Iterable
from typing import Any

import keras

import embank
from embank._layer_tables import Source, layer_source
from embank._pretrained import Model, Pretrained, copy_tables, note_reader
from embank._pretrained.readers import result_variable
from embank.keras._converting.obstacles import has_own, obstacle, outside_use
from embank.keras._converting.paths import layout_of, paths_of
from embank.keras._converting.swapping import swap
from embank.keras._layers.embedding import Embedding, table_options
from embank.keras._weights.anchor import anchors_of

ROOT_NAME = "embedding"  # A model that is itself one layer has no path.


def convert(
    model: Any,
    store: Source,
    optimizer: Any = None,
    *,
    prefix: str = "",
    exclude: str | Iterable[str] = (),
    reuse: bool = False,
    **options: Any,
) -> Any:
    """Moves the `keras.layers.Embedding` layers of `model` into `store`, and returns the model.

    Each layer stays the same object, so every reference to it holds. A table's name is `prefix`
    and its layer's path. Weights are copied only into tables that this call creates, and another
    model's table is refused unless `reuse`. The layers at the paths in `exclude` stay, with all
    that is in them. A layer that would behave differently is refused before anything changes.
    Other keywords go to `store.create_table`.
    """
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"convert takes a Keras model or layer, not a {type(model).__name__}")
    store = layer_source(store)
    paths = paths_of(model)
    layers = _chosen(paths, [exclude] if isinstance(exclude, str) else list(exclude))
    for path, layer in layers.items():
        if cause := obstacle(layer) or outside_use(layer, paths.values()):
            raise embank.InvalidArgumentError(
                f"layer {path!r} cannot be converted: {cause}. To leave it, pass exclude=[{path!r}]"
            )
    if not layers:
        return model
    options["optimizer"] = optimizer
    sources = {}
    for path, layer in layers.items():
        if not layer.built:
            layer.build()
        sources[path] = Pretrained(
            prefix + (path or ROOT_NAME),
            layer.embeddings.numpy(),
            None,
            table_options(options),
            frozen=not layer.embeddings.trainable,
            imported_as=[layer.name, layer.embeddings.path],
        )
    variable = result_variable(model)
    is_evaluator = not model.trainable
    described = Model(type(model).__name__, layout_of(paths), is_evaluator, bool(prefix), variable)
    copy_tables(store, list(sources.values()), described, reuse=reuse)
    swaps = [
        (layer, _counterpart(layer, store, sources[path].name, options))
        for path, layer in layers.items()
    ]
    swap(swaps)
    for layer, source in zip(layers.values(), sources.values(), strict=True):
        anchors_of(layer)[0].rows.buffer.copy.objection = source.objection
        note_reader(store, source, layer, model, variable)
    return model


def _chosen(paths: dict[str, Any], exclude: list[str]) -> dict[str, Any]:
    if unknown := [path for path in exclude if path not in paths]:
        raise embank.InvalidArgumentError(
            f"exclude names {unknown}, but the model's layers are {list(filter(None, paths))}"
        )
    kept = {id(layer) for path in exclude for layer in paths[path]._flatten_layers()}
    layers = {path: layer for path, layer in paths.items() if id(layer) not in kept}
    for path, layer in layers.items():
        if not layer.built and has_own(layer, "build"):
            raise embank.InvalidArgumentError(
                f"{f'layer {path!r}' if path else 'the model'} is not built, and may yet make "
                "embeddings of its own: build the model, or call it once, before convert"
            )
    return {
        path: layer for path, layer in layers.items() if isinstance(layer, keras.layers.Embedding)
    }


def _counterpart(layer: Any, store: Source, name: str, options: dict[str, Any]) -> Embedding:
    options = {**options, "combiner": None}  # That of the table must not make the layer pool.
    new = Embedding(
        store,
        name,
        layer.output_dim,
        mask_zero=layer.mask_zero,
        trainable=layer.trainable,
        activity_regularizer=layer.activity_regularizer,
        layer_name=layer.name,
        **options,
    )
    new.row_policy, new.output_dtype = layer.dtype_policy.name, layer.compute_dtype
    new.weights[0].trainable = layer.embeddings.trainable and isinstance(store, embank.Store)
    return new

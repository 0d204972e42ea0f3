"""Turns a model's `keras.layers.Embedding` layers into embank's, where they stand."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import keras

import embank
from embank._layer_tables import Source, layer_source
from embank._pretrained import Model, Pretrained, copy_tables, note_reader
from embank._pretrained.readers import result_variable
from embank.keras._layers.embedding import Embedding, table_options
from embank.keras._weights.anchor import WITHOUT_REGULARIZER, Anchor

ROOT_NAME = "embedding"  # A model that is itself one layer has no path.

_PLAIN = keras.layers.Embedding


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
    paths = _paths(model)
    layers = _chosen(paths, [exclude] if isinstance(exclude, str) else list(exclude))
    for path, layer in layers.items():
        if cause := _obstacle(layer) or _outside_use(layer, paths.values()):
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
    described = Model(type(model).__name__, _layout(paths), is_evaluator, bool(prefix), variable)
    copy_tables(store, list(sources.values()), described, reuse=reuse)
    swaps = [
        (layer, _counterpart(layer, store, sources[path].name, options))
        for path, layer in layers.items()
    ]
    for (layer, new), source in zip(swaps, sources.values(), strict=True):
        old = layer.embeddings
        become(layer, new)
        note_reader(store, source, layer, model, variable)
        for each in _optimizers(paths.values()):
            _hand_over(each, old, layer.weights[0])
    for each in paths.values():
        if isinstance(each, keras.Model):
            # The traced steps read the old weights, and XLA cannot call Python.
            each.train_function = each.test_function = each.predict_function = None
            each.jit_compile = False
    return model


def become(layer: Any, new: Embedding) -> None:
    """Gives `layer` the class and the state of `new`, but keeps its place in every model."""
    kept = {name: vars(layer)[name] for name in ("_inbound_nodes", "_outbound_nodes")}
    vars(layer).clear()
    vars(layer).update(vars(new), **kept)
    del vars(layer)["build"]  # Keras has bound this wrapper to `new`.
    object.__setattr__(layer, "__class__", Embedding)


def _paths(model: Any) -> dict[str, Any]:
    """Every layer, once. A path is the same in each run, unlike the names that Keras makes up."""
    found, seen = {"": model}, {id(model)}

    def visit(parent: Any, parents_path: str) -> None:
        for name, layer in _children(parent):
            if id(layer) not in seen:
                seen.add(id(layer))
                path = f"{parents_path}.{name}" if parents_path else name
                while path in found:
                    path += "_"
                found[path] = layer
                visit(layer, path)

    visit(model, "")
    return found


def _children(parent: Any) -> Iterator[tuple[str, Any]]:
    """A layer goes by the name that it was given, else by its attribute, else by kind and order."""
    attributes = {id(value): name for name, value in reversed(vars(parent).items())}
    counts = Counter[str]()
    for layer in parent._flatten_layers(include_self=False, recursive=False):
        kind = re.sub(r"_\d+$", "", layer.name)
        if kind.replace("_", "") != type(layer).__name__.replace("_", "").lower():
            yield layer.name, layer
        elif id(layer) in attributes:
            yield attributes[id(layer)], layer
        else:
            yield f"{kind}_{counts[kind]}" if counts[kind] else kind, layer
            counts[kind] += 1


def _chosen(paths: dict[str, Any], exclude: list[str]) -> dict[str, Any]:
    if unknown := [path for path in exclude if path not in paths]:
        raise embank.InvalidArgumentError(
            f"exclude names {unknown}, but the model's layers are {list(filter(None, paths))}"
        )
    kept = {id(layer) for path in exclude for layer in paths[path]._flatten_layers()}
    layers = {path: layer for path, layer in paths.items() if id(layer) not in kept}
    for path, layer in layers.items():
        if not layer.built and _has_own(layer, "build"):
            raise embank.InvalidArgumentError(
                f"{f'layer {path!r}' if path else 'the model'} is not built, and may yet make "
                "embeddings of its own: build the model, or call it once, before convert"
            )
    return {path: layer for path, layer in layers.items() if isinstance(layer, _PLAIN)}


def _has_own(layer: Any, method: str) -> bool:
    module = getattr(type(layer), method).__module__
    return module.partition(".")[0] not in ("keras", "embank")


def _obstacle(layer: Any) -> str | None:
    if type(layer) is not _PLAIN or "call" in vars(layer):
        return f"this {type(layer).__name__} has code of its own"
    if layer.lora_rank or layer.quantization_mode:
        return "it has LoRA weights, or is quantized"
    weight = layer.embeddings if layer.built else None
    if layer.embeddings_regularizer or getattr(weight, "regularizer", None):
        return f"an embeddings_regularizer reads every row in each step. {WITHOUT_REGULARIZER}"
    if layer.embeddings_constraint or getattr(weight, "constraint", None):
        return "embank has no embeddings_constraint"
    if layer.variable_dtype == "float64":
        return "a table holds no float64"
    return None


def _outside_use(layer: Any, everything: Iterable[Any]) -> str | None:
    if not layer.built:
        return None
    weight = layer.embeddings
    for other in everything:
        held = [*other._trainable_variables, *other._non_trainable_variables, *vars(other).values()]
        for node in getattr(other, "_nodes_by_depth", {}).values():
            held += keras.tree.flatten([(n.arguments.args, n.arguments.kwargs) for n in node])
        if other is not layer and any(each is weight or each is weight.value for each in held):
            return (
                f"{other.name!r} holds its weight too. Read layer.embeddings inside a call instead"
            )
    for optimizer in _optimizers(everything):
        has_slots = any(each.ndim for each in optimizer.variables)
        if has_slots and any(each is weight for each in optimizer._trainable_variables):
            return (
                "the optimizer has state for its weight already. Compile the model with a new "
                "optimizer before convert"
            )
    return None


def _optimizers(layers: Iterable[Any]) -> Iterator[Any]:
    for layer in layers:
        for value in vars(layer).values():
            while isinstance(value, keras.optimizers.Optimizer):
                yield value
                value = getattr(value, "inner_optimizer", None)


def _hand_over(optimizer: Any, old: Any, anchor: Anchor) -> None:
    """An optimizer knows a weight by a key, once it is built or has been told to spare it decay."""
    old_key, key = optimizer._var_key(old), optimizer._var_key(anchor)
    if old_key in (spared := getattr(optimizer, "_exclude_from_weight_decay", ())):
        spared.add(key)  # type: ignore[union-attr]
    if (index := optimizer._trainable_variables_indices.pop(old_key, None)) is not None:
        optimizer._trainable_variables_indices[key] = index
        optimizer._trainable_variables[index] = anchor
        optimizer._weight_decay_by_var_key[key] = optimizer._weight_decay_by_var_key[old_key]


def _layout(paths: dict[str, Any]) -> list[Any]:
    """The model's layers and their sizes, without the numbers that Keras puts into names."""
    return [
        [re.sub(r"_\d+", "", path), getattr(layer, "units", None)]
        for path, layer in paths.items()
        if not isinstance(layer, keras.layers.InputLayer)
    ]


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

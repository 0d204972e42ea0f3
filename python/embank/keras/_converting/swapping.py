"""Puts embank's layer in the place of Keras's, so that nothing goes on with the old weight."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from embank.keras._layers.embedding import Embedding
from embank.keras._weights.anchor import Anchor


def swap(pairs: Sequence[tuple[Any, Embedding]]) -> None:
    """Each plain layer becomes its counterpart, also for models that `convert` was not given."""
    models = _models_with([layer for layer, _ in pairs])
    holders = [each for model in models for each in model._flatten_layers()]
    # An optimizer with slots for the old weight refuses the anchor, and asks for a new optimizer.
    optimizers = [each for each in optimizers_of(holders) if not has_slots(each)]
    for layer, new in pairs:
        for optimizer in optimizers:
            _hand_over(optimizer, layer.embeddings, new.weights[0])
        become(layer, new)
    for model in models:
        # The traced steps read the old weights, and XLA cannot call Python.
        model.train_function = model.test_function = model.predict_function = None
        model.jit_compile = False


def become(layer: Any, new: Embedding) -> None:
    """Gives `layer` the class and the state of `new`, but keeps its place in every model."""
    weight = layer.embeddings if layer.built else None
    kept = {name: vars(layer)[name] for name in ("_inbound_nodes", "_outbound_nodes")}
    # Such as those that the user has set.
    kept |= {k: v for k, v in vars(layer).items() if not (k.startswith("_") or hasattr(new, k))}
    vars(layer).clear()
    vars(layer).update(vars(new), **kept)
    del vars(layer)["build"]  # Keras has bound this wrapper to `new`.
    object.__setattr__(layer, "__class__", Embedding)
    if weight is not None:
        _retire(weight, layer)


def _retire(weight: Any, layer: Any) -> None:
    """Whoever has kept the old weight now has `layer.embeddings`.

    A graph that was traced with its variable cannot be reached from here. Emptying the variable
    makes that graph fail rather than read stale rows, and frees the memory.
    """
    for part in getattr(weight.value, "values", [weight.value]):  # One for each replica.
        tf.raw_ops.AssignVariableOp(resource=part.handle, value=tf.zeros([], part.dtype))
    matrix = layer.embeddings
    vars(weight).clear()
    vars(weight).update(vars(matrix))
    weight.__class__ = type(matrix)


def _models_with(layers: Sequence[Any]) -> list[Any]:
    """A layer does not know its models, so this asks the garbage collector for every model."""
    kinds = [keras.Model]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    wanted = set(map(id, layers))
    return [
        model
        for model in gc.get_referrers(*kinds)
        if issubclass(type(model), keras.Model)
        and "_layers" in vars(model)  # Its constructor may have failed.
        and not wanted.isdisjoint(map(id, model._flatten_layers()))
    ]


def has_slots(optimizer: Any) -> bool:
    return any(each.ndim for each in optimizer.variables)


def optimizers_of(layers: Iterable[Any]) -> Iterator[Any]:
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

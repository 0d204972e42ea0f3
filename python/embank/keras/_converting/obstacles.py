"""Finds the reasons why a layer would behave differently once it is converted."""

from collections.abc import Iterable
from typing import Any

import keras

from embank.keras._converting.swapping import has_slots, optimizers_of
from embank.keras._weights.anchor import WITHOUT_REGULARIZER


def has_own(layer: Any, method: str) -> bool:
    module = getattr(type(layer), method).__module__
    return module.partition(".")[0] not in ("keras", "embank")


def obstacle(layer: Any) -> str | None:
    if type(layer) is not keras.layers.Embedding or "call" in vars(layer):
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


def outside_use(layer: Any, everything: Iterable[Any]) -> str | None:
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
    for optimizer in optimizers_of(everything):
        if has_slots(optimizer) and any(each is weight for each in optimizer._trainable_variables):
            return (
                "the optimizer has state for its weight already. Compile the model with a new "
                "optimizer before convert"
            )
    return None

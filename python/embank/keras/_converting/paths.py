"""Names a model's layers in a way that each run of its program repeats."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras


def paths_of(model: Any) -> dict[str, Any]:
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


def layout_of(paths: dict[str, Any]) -> list[Any]:
    """The model's layers and their sizes, without the numbers that Keras puts into names."""
    return [
        [re.sub(r"_\d+", "", path), getattr(layer, "units", None)]
        for path, layer in paths.items()
        if not isinstance(layer, keras.layers.InputLayer)
    ]

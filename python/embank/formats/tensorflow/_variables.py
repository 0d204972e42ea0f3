"""What the tensors of a TensorFlow checkpoint are called in the model that saved them."""

import re
from collections import Counter
from typing import Any

from embank.formats._protobuf import parse
from embank.formats.tensorflow._bundle import Bundle

GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_BY_POSITION = re.compile(r"(.*/)?(_?(trainable_|all_|non_trainable_)?variables|_?weights)/\d+")


class Variables:
    """`keys` maps a path (a key without `.ATTRIBUTES`) to its key; `labels` a key to its name."""

    def __init__(self, bundle: Bundle) -> None:
        self.tensors = bundle.tensors
        self.keys = {key.removesuffix(_VALUE): key for key in bundle.tensors}
        self.object_based = GRAPH in bundle.tensors
        self._nodes: Any = []
        if self.object_based and self.tensors[GRAPH].dtype == "string":
            self._nodes = parse("Graph", self.tensors[GRAPH].read().flat[0], bundle.index).nodes
        self.labels = {
            each.checkpoint_key.decode(errors="replace"): each.full_name.decode(errors="replace")
            for node in self._nodes
            for each in node.attributes
        }

    def names(self) -> dict[str, str]:
        """The name for each key: its path, or its label if Keras 3 saved it only by position."""
        counts = Counter([*self.labels.values(), *self.keys])
        names = {}
        for path, key in self.keys.items():
            label = self.labels.get(key, "")
            own = label and counts[label] == 1 and _BY_POSITION.fullmatch(path)
            names[key] = label if own else path
        return names

    def trained_by(self, optimizer: str) -> list[str]:
        """The keys of the variables of the Keras 3 optimizer at this path, in its order."""
        found = self._nodes[:1]
        for step in [*filter(None, optimizer.split("/")), "_trainable_variables"]:
            found = [n for node in found for name, n in self._children(node) if name == step]
        return [
            each.checkpoint_key.decode(errors="replace")
            for node in found
            for _, child in self._children(node)
            for each in child.attributes
        ]

    def _children(self, node: Any) -> list[tuple[str, Any]]:
        return [
            (child.local_name.decode(errors="replace"), self._nodes[child.node_id])
            for child in node.children
            if 0 <= child.node_id < len(self._nodes)
        ]

    def number(self, *paths: str) -> tuple[str, Any] | None:
        """The key and the value of the first of these that is a finite scalar."""
        for key in filter(None, map(self.keys.get, paths)):
            tensor = self.tensors[key]
            if tensor.shape == () and tensor.dtype in ("int32", "int64", "float32", "float64"):
                # As a text, a float32 0.9 is the 0.9 that the user wrote.
                value = tensor.read()[()]
                number = int(value) if tensor.dtype.startswith("int") else float(str(value))
                if 0 <= number < 2**63:
                    return key, number
        return None

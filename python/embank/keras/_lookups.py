"""A layer's pull as an op of TensorFlow, with a gradient."""

import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from embank._arrays import Floats, Ids, Owner
from embank._known_tables import known_tables
from embank._layer_tables import reader_of
from embank.keras._config import COMBINERS
from embank.keras._gradients import ANCHOR_SIZE, NOT_BY_HAND, Pairs
from embank.keras._host import Tensor, on_host
from embank.keras._tables import Tables

_numbers = itertools.count()


class Lookups:
    """Pulls from all of a layer's tables at once, and hands the gradients to their buffers."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._gradients: dict[tuple[tuple[int, ...], tuple[str, ...]], str] = {}

    def pull(
        self, ids: Sequence[Tensor], anchors: Mapping[str, Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The rows of each feature and its table's combiner, in one round trip.

        Gradients take the rows to be a function of `anchors`, which has those of the tables that
        train. A combiner is an index into COMBINERS: a tensor, so that a graph follows an alter.
        """
        trained = tuple(anchors)
        inputs = [*ids, *map(tf.convert_to_tensor, anchors.values())]
        dtypes = [*[tf.float32] * len(ids), tf.int32, tf.int64]
        pull = functools.partial(self._pull, trained)
        if tf.executing_eagerly() or not trained:
            outputs = on_host(pull, inputs, dtypes)
            self._watch_each(inputs, outputs, trained)
        else:
            # tf.vectorized_map copies the op into a loop. A tf.custom_gradient would stay behind
            # with the tensors that it closes over, whereas this gradient goes with the op.
            gradient = self._gradient_for(tuple(range(len(ids))), trained)
            with tf.compat.v1.get_default_graph().gradient_override_map({"PyFunc": gradient}):
                outputs = on_host(pull, inputs, dtypes)
            tf.__internal__.record_gradient(gradient, inputs, (), outputs)
        *rows, combiners, _ = outputs
        for matrix, feature in zip(rows, self._tables.features, strict=True):
            matrix.set_shape([None, feature.table.dim])
        combiners.set_shape([len(rows)])
        return rows, tf.unstack(combiners)

    def _watch_each(
        self, inputs: list[Tensor], outputs: list[Tensor], trained: tuple[str, ...]
    ) -> None:
        """Feature by feature, so that a tape never asks about one that the loss does not use."""
        count = len(self._tables.features)
        for number, name in enumerate(self._tables.feature_tables):
            if name in trained:
                tf.__internal__.record_gradient(
                    self._gradient_for((number,), (name,)),
                    [inputs[number], inputs[count + trained.index(name)]],
                    (),
                    [outputs[number], outputs[-1]],
                )

    def _gradient_for(self, features: tuple[int, ...], trained: tuple[str, ...]) -> str:
        """The name of the gradient of a pull of these features, with the anchors of `trained`."""
        if (features, trained) not in self._gradients:
            backward = weakref.WeakMethod(self._backward)  # TensorFlow keeps a gradient forever.
            name = self._gradients[features, trained] = f"EmbankPull{next(_numbers)}"

            @tf.RegisterGradient(name)  # type: ignore[untyped-decorator]
            def gradient(op: Any, *gradients: Tensor) -> list[Tensor | None]:
                method = backward()
                return (
                    method(features, trained, op, gradients) if method else [None] * len(op.inputs)
                )

        return self._gradients[features, trained]

    def _backward(
        self, features: tuple[int, ...], trained: tuple[str, ...], op: Any, gradients: Sequence[Any]
    ) -> list[Tensor | None]:
        """The op takes each feature's ids and the anchors, and its outputs end in the stamp."""
        used = [
            (n, feature)
            for n, feature in enumerate(features)
            if self._tables.feature_tables[feature] in trained and not _is_unused(gradients[n])
        ]
        names = [t for t in trained if any(self._tables.feature_tables[f] == t for _, f in used)]
        if not used:
            return [None] * len(op.inputs)
        arrays = [
            each for n, _ in used for each in (op.inputs[n], tf.convert_to_tensor(gradients[n]))
        ]
        is_in_loop = _is_in_loop()
        for name in names:
            self._tables.buffers[name].is_in_loop |= is_in_loop
        record = functools.partial(self._record, tuple(f for _, f in used), names, is_in_loop)
        results = on_host(record, [op.outputs[-1], *arrays], [tf.float32] * len(names))
        for result in results:
            result.set_shape([ANCHOR_SIZE])
        by_table = dict(zip(names, results, strict=True))
        return [*[None] * len(features), *map(by_table.get, trained)]

    def _pull(self, trained: tuple[str, ...], *arrays: Any) -> list[Any]:
        count = len(self._tables.features)
        for name, anchor in zip(trained, arrays[count:], strict=True):
            if anchor.any():
                raise Owner(name).error(NOT_BY_HAND)
        for buffer in self._tables.buffers.values():
            buffer.note_pull()
        wanted: dict[str, tuple[Ids, ...]] = dict.fromkeys(self._tables.buffers, ())
        for name, some in zip(self._tables.feature_tables, arrays[:count], strict=True):
            wanted[name] += (some,)
        pulled = self._tables.store.pull(wanted)
        rows = {name: iter(matrices) for name, matrices in pulled.items()}
        known = known_tables(reader_of(self._tables.store))
        combiners = [
            COMBINERS.index(known[name].spec.combiner) for name in self._tables.feature_tables
        ]
        matrices = [next(rows[name]) for name in self._tables.feature_tables]
        stamp = np.array([pulled.version, next(_numbers)], np.int64)
        return [*matrices, np.array(combiners, np.int32), stamp]

    def _record(
        self,
        features: tuple[int, ...],
        names: list[str],
        is_in_loop: bool,
        stamp: Ids,
        *arrays: Any,
    ) -> list[Floats]:
        """`stamp` has the pull's version and number, and `arrays` ids and gradients in turns."""
        version, number = stamp.tolist()
        pairs: dict[str, Pairs] = {name: [] for name in names}
        for feature, ids, gradients in zip(features, arrays[::2], arrays[1::2], strict=True):
            pairs[self._tables.feature_tables[feature]].append((ids, gradients))
        return [
            self._tables.buffers[n].record(pairs[n], version, (number, features), is_in_loop)
            for n in names
        ]


def _is_in_loop() -> bool:
    """Whether this traces the gradient of a loop, other than one made by `tf.vectorized_map`."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None:
        if type(graph).__name__ == "_WhileBodyGradFuncGraph" and "pfor" not in graph.name:
            return True
        graph = getattr(graph, "outer_graph", None)
    return False


def _is_unused(gradient: Any) -> bool:
    """TensorFlow makes up zeros for an output that the loss does not depend on."""
    return gradient is None or (tf.is_symbolic_tensor(gradient) and gradient.op.type == "ZerosLike")

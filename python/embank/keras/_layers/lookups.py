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
from embank.keras._host import Tensor, on_host
from embank.keras._layers.tables import Tables
from embank.keras._training.gradients import ANCHOR_SIZE, NOT_BY_HAND, Pairs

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
        # As one tensor, since each one that passes to Python and back has its price.
        inputs = [*ids, tf.stack(list(anchors.values()))] if trained else list(ids)
        dtypes = [*[tf.float32] * len(ids), tf.int32, tf.int64]
        pull = functools.partial(self._pull, trained)
        if tf.executing_eagerly() or not trained:
            outputs = on_host(pull, inputs, dtypes)
            self._watch_each(inputs, outputs, anchors)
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
        self, ids: list[Tensor], outputs: list[Tensor], anchors: Mapping[str, Tensor]
    ) -> None:
        """Feature by feature, so that a tape never asks about one that the loss does not use."""
        for number, name in enumerate(self._tables.feature_tables):
            if name in anchors:
                tf.__internal__.record_gradient(
                    self._gradient_for((number,), (name,)),
                    [ids[number], tf.convert_to_tensor(anchors[name])],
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
        if not used:
            return [None] * len(op.inputs)
        arrays = [
            each for n, _ in used for each in (op.inputs[n], tf.convert_to_tensor(gradients[n]))
        ]
        is_in_loop, shape = _is_in_loop(), op.inputs[-1].shape
        for name in trained:
            self._tables.buffers[name].is_in_loop |= is_in_loop
        record = functools.partial(self._record, tuple(f for _, f in used), trained, is_in_loop)
        (result,) = on_host(record, [op.outputs[-1], *arrays], [tf.float32])
        return [*[None] * len(features), tf.reshape(result, shape)]

    def _pull(self, trained: tuple[str, ...], *arrays: Any) -> list[Any]:
        count = len(self._tables.features)
        if trained and np.count_nonzero(arrays[-1]):
            raise Owner(trained[arrays[-1].any(axis=1).argmax()]).error(NOT_BY_HAND)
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
        self, features: tuple[int, ...], trained: tuple[str, ...], is_in_loop: bool, *arrays: Any
    ) -> list[Floats]:
        """`arrays` has the pull's version and number, and then ids and gradients in turns."""
        version, number = arrays[0].tolist()
        pairs: dict[str, Pairs] = {name: [] for name in trained}
        for feature, ids, gradients in zip(features, arrays[1::2], arrays[2::2], strict=True):
            pairs[self._tables.feature_tables[feature]].append((ids, gradients))
        result, lookup = np.zeros((len(trained), ANCHOR_SIZE), np.float32), (number, features[0])
        with np.errstate(over="ignore", invalid="ignore"):
            for (name, own), gradient in zip(pairs.items(), result, strict=True):
                if own:
                    self._tables.buffers[name].record(own, version, lookup, is_in_loop, gradient)
        return [result]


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

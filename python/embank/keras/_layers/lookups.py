"""A layer's pull as an op of TensorFlow, with a gradient."""

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import embank
from embank._arrays import Floats, Ids, Owner
from embank._known_tables import known_tables
from embank._layer_tables import reader_of
from embank.keras._config import COMBINERS
from embank.keras._host import Tensor, on_host
from embank.keras._layers.tables import Tables
from embank.keras._training.gradients import ANCHOR_SIZE, NOT_BY_HAND, Pairs, is_changed_by_hand
from embank.keras._weights.anchor import Anchor

_SECOND_ORDER = "EmbankRecord"
_numbers = itertools.count()


class _Route(NamedTuple):
    """Where the gradients of one pull go."""

    features: tuple[int, ...]
    tables: tuple[str, ...]  # Those whose anchors the op takes.
    frozen: tuple[str, ...] = ()  # Those of them that were frozen when its graph was traced.


class Lookups:
    """Pulls from all of a layer's tables at once, and hands the gradients to their buffers."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._anchors: dict[str, Anchor] = {}
        self._gradients: dict[_Route, str] = {}

    def pull(
        self, ids: Sequence[Tensor], given: Mapping[str, Anchor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The rows of each feature and its table's combiner, in one round trip.

        Gradients take the rows to be a function of the anchors that are `given`, by table. A
        combiner is an index into COMBINERS: a tensor, so that a graph follows an alter.
        """
        self._anchors.update(given)
        anchors = {name: anchor.labelled_value() for name, anchor in given.items()}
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
            frozen = tuple(name for name in trained if not given[name].trainable)
            gradient = self._gradient_for(_Route(tuple(range(len(ids))), trained, frozen))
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
                    self._gradient_for(_Route((number,), (name,))),
                    [ids[number], tf.convert_to_tensor(anchors[name])],
                    (),
                    [outputs[number], outputs[-1]],
                )

    def _gradient_for(self, route: _Route) -> str:
        """The name under which TensorFlow knows the gradient of such a pull."""
        if route not in self._gradients:
            backward = weakref.WeakMethod(self._backward)  # TensorFlow keeps a gradient forever.
            name = self._gradients[route] = f"EmbankPull{next(_numbers)}"

            @tf.RegisterGradient(name)  # type: ignore[untyped-decorator]
            def gradient(op: Any, *gradients: Tensor) -> list[Tensor | None]:
                method = backward()
                return method(route, op, gradients) if method else [None] * len(op.inputs)

        return self._gradients[route]

    def _backward(self, route: _Route, op: Any, gradients: Sequence[Any]) -> list[Tensor | None]:
        """The op takes each feature's ids and the anchors, and its outputs end in the stamp."""
        features, trained, _ = route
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
            self._tables.buffers[name].is_unordered |= _is_unordered(op)
        route = route._replace(features=tuple(feature for _, feature in used))
        record = functools.partial(self._record, route, is_in_loop)
        (result,) = _without_gradient(record, [op.outputs[-1], *arrays])
        return [*[None] * len(features), tf.reshape(result, shape)]

    def _pull(self, trained: tuple[str, ...], *arrays: Any) -> list[Any]:
        count = len(self._tables.features)
        if trained and is_changed_by_hand(arrays[-1]):
            changed = list(map(is_changed_by_hand, arrays[-1]))
            raise Owner(trained[changed.index(True)]).error(NOT_BY_HAND)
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

    def _record(self, route: _Route, is_in_loop: bool, *arrays: Any) -> list[Floats]:
        """`arrays` has the pull's version and number, and then ids and gradients in turns."""
        features, trained, frozen = route
        version, number = arrays[0].tolist()
        pairs: dict[str, Pairs] = {name: [] for name in trained}
        for feature, ids, gradients in zip(features, arrays[1::2], arrays[2::2], strict=True):
            name = self._tables.feature_tables[feature]
            if name not in frozen or self._anchors[name].trainable:
                pairs[name].append((ids, gradients))
        result, lookup = np.zeros((len(trained), ANCHOR_SIZE), np.float32), (number, features[0])
        with np.errstate(over="ignore", invalid="ignore"):
            for (name, own), gradient in zip(pairs.items(), result, strict=True):
                if own:
                    self._tables.buffers[name].record(own, version, lookup, is_in_loop, gradient)
        return [result]


def _without_gradient(record: Callable[..., list[Floats]], inputs: list[Tensor]) -> list[Tensor]:
    """Calls `record` so that a loss that uses its result, an anchor's gradient, is an error."""
    if tf.executing_eagerly():
        outputs = on_host(record, inputs, [tf.float32])
    else:
        with tf.compat.v1.get_default_graph().gradient_override_map({"PyFunc": _SECOND_ORDER}):
            outputs = on_host(record, inputs, [tf.float32])
    tf.__internal__.record_gradient(_SECOND_ORDER, inputs, (), outputs)
    return outputs


@tf.RegisterGradient(_SECOND_ORDER)  # type: ignore[untyped-decorator]
def _refuse_second_order(op: Any, gradient: Tensor) -> list[None]:
    """It looks at the values, since a graph's backward pass covers outputs that no loss uses."""

    def refuse(values: Floats) -> list[np.bool_]:
        if values.any():
            raise embank.InvalidArgumentError(
                "a table's gradient only stands for the row gradients, and cannot be part of a "
                "loss. Take the inner gradient for the layer's output instead"
            )
        return [np.True_]

    on_host(refuse, [tf.convert_to_tensor(gradient)], [tf.bool])
    return [None] * len(op.inputs)


def _is_in_loop() -> bool:
    """Whether this traces the gradient of a loop, other than one made by `tf.vectorized_map`."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None:
        if type(graph).__name__ == "_WhileBodyGradFuncGraph" and "pfor" not in graph.name:
            return True
        graph = getattr(graph, "outer_graph", None)
    return False


def _is_unordered(op: Any) -> bool:
    """Whether this traces the gradient of a function or a branch inside a graph.

    It may run before a later pull of the same forward pass.
    """
    if tf.executing_eagerly():
        return False
    graph = tf.compat.v1.get_default_graph()
    is_inner = getattr(getattr(graph, "outer_graph", None), "building_function", False)
    return bool(is_inner and op.outputs[-1].graph is not graph)


def _is_unused(gradient: Any) -> bool:
    """TensorFlow makes up zeros for an output that the loss does not depend on."""
    return gradient is None or (tf.is_symbolic_tensor(gradient) and gradient.op.type == "ZerosLike")

"""Runs Python inside a TensorFlow graph, and gets embank's errors back out of it."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

import embank

# A dense, ragged, sparse or symbolic tensor. Neither TensorFlow nor Keras ships type hints.
Tensor: TypeAlias = Any

_NOT_EXPORTABLE = (
    "A SavedModel cannot hold embank's layers, which call Python. Use model.save and "
    "embank.keras.load_model. To serve without embank, build the model with keras.layers.Embedding "
    "and export that after plain.set_weights(model.get_weights()), or use `embank export`."
)
_NOT_COMPILABLE = (
    "XLA cannot compile embank's layers or their optimizer's step, which call Python. Use "
    "jit_compile=False, and compile only the functions that take the layers' outputs"
)

# TensorFlow passes on only an exception's text, so `unwrap_errors` looks the exception up here.
_recent_errors: collections.deque[embank.Error] = collections.deque(maxlen=16)


def on_host(
    function: Callable[..., Sequence[Any]], inputs: Sequence[Tensor], dtypes: Sequence[Any]
) -> list[Tensor]:
    """Calls `function` with numpy arrays. In a graph, such calls keep their order and all run."""
    if tf.executing_eagerly():
        results = function(*(tensor.numpy() for tensor in inputs))
        return [tf.convert_to_tensor(*each) for each in zip(results, dtypes, strict=True)]

    def remembering_errors(*arrays: Any) -> list[Any]:
        try:
            return list(function(*arrays))
        except embank.Error as error:
            _recent_errors.append(error)
            raise error.with_traceback(None) from None  # Its frames would keep the batch alive.

    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise embank.InvalidArgumentError(_NOT_COMPILABLE)
    if tf.inside_function():
        tf.compat.v1.get_default_graph().mark_as_unsaveable(_NOT_EXPORTABLE)
    outputs = tf.numpy_function(remembering_errors, inputs, list(dtypes), name="embank")
    return list(tf.nest.flatten(outputs))


@contextlib.contextmanager
def unwrap_errors() -> Iterator[None]:
    """In this block, an embank error inside a graph is raised as itself, not as an `OpError`."""
    try:
        yield
    except tf.errors.OpError as wrapper:
        for error in reversed(list(_recent_errors)):
            if f"{type(error).__name__}: {error}" in wrapper.message:
                raise error from None
        raise

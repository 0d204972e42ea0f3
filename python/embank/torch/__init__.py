"""PyTorch layers whose rows live in a store, and the optimizer that trains them."""

from embank.torch._collection import EmbeddingCollection
from embank.torch._converting.convert import convert
from embank.torch._converting.to_torch import to_torch
from embank.torch._embedding import Embedding
from embank.torch._embedding_bag import EmbeddingBag
from embank.torch._feature import Feature
from embank.torch._optimizer import Optimizer
from embank.torch._parameter.handle import dense_parameters
from embank.torch._saves.saving import find_save, load, read_state, save

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "Feature",
    "Optimizer",
    "convert",
    "dense_parameters",
    "find_save",
    "load",
    "read_state",
    "save",
    "to_torch",
]

"""PyTorch layers whose rows live in a store, and the optimizer that trains them."""

from embank.torch._embedding import Embedding
from embank.torch._embedding_bag import EmbeddingBag
from embank.torch._optimizer import Optimizer
from embank.torch._saving import load, save

__all__ = ["Embedding", "EmbeddingBag", "Optimizer", "load", "save"]

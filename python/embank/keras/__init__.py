"""Layers for Keras 3 on TensorFlow whose rows live in a store. Any Keras optimizer drives them."""

from embank.keras._collection import EmbeddingCollection
from embank.keras._config import FeatureConfig, TableConfig
from embank.keras._embedding import Embedding, EmbeddingBag
from embank.keras._host import unwrap_errors
from embank.keras._sources import load_model
from embank.keras._update import extend_optimizers as _extend_optimizers

_extend_optimizers()

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "FeatureConfig",
    "TableConfig",
    "load_model",
    "unwrap_errors",
]

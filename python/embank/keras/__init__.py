"""Layers for Keras 3 on TensorFlow whose rows live in a store. Any Keras optimizer drives them."""

from embank.keras._config import FeatureConfig, TableConfig
from embank.keras._converting.convert import convert
from embank.keras._host import unwrap_errors
from embank.keras._layers.collection import EmbeddingCollection
from embank.keras._layers.embedding import Embedding, EmbeddingBag
from embank.keras._saving.loading import extend_embedding as _extend_embedding
from embank.keras._saving.loading import extend_unpickling as _extend_unpickling
from embank.keras._saving.loading import load_model
from embank.keras._training.update import extend_optimizers as _extend_optimizers
from embank.keras._weights.checkpoints import Checkpoints
from embank.keras._weights.methods import extend_models as _extend_models

_extend_optimizers()
_extend_models()
_extend_embedding()
_extend_unpickling()

__all__ = [
    "Checkpoints",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "FeatureConfig",
    "TableConfig",
    "convert",
    "load_model",
    "unwrap_errors",
]

"""Brings tables in from other formats, and takes them out again, in bounded memory.

embank.import_checkpoint("safetensors", "model.safetensors", "checkpoints")
store = embank.open(restore="checkpoints")
embank.export_checkpoint("tensorflow", "checkpoints", "out/model.ckpt")
"""

from embank.formats import dlrm
from embank.formats._calls import FORMATS, export_checkpoint, import_checkpoint, other_tensors
from embank.formats._report import Item, Report

__all__ = [
    "FORMATS",
    "Item",
    "Report",
    "dlrm",
    "export_checkpoint",
    "import_checkpoint",
    "other_tensors",
]

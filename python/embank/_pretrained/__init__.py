"""Copies a model's weight matrices into tables, for the `convert` of every framework."""

from embank._pretrained.clashes import Model
from embank._pretrained.copying import copy_tables
from embank._pretrained.matrix import Pretrained
from embank._pretrained.readers import note_reader
from embank._provenance import note_paddings

__all__ = ["Model", "Pretrained", "copy_tables", "note_paddings", "note_reader"]

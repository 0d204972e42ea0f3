"""`convert`: which of a model's layers become embank's, under what names, and how."""

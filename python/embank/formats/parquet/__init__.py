"""Parquet: a file, or a folder of parts, for each table."""

# Readers of a folder pass over names that start with an underscore.
TENSORS_FILE = "_tensors.parquet"
NOTES_FILE = "_embank.json"
NOTES_KEY = b"embank"

"""A table among a model's weights: how they are read, set and brought back with its rows."""

"""TensorFlow's V2 checkpoints and SavedModel variables, name-based and object-based."""

NOTES_SUFFIX = ".embank.json"

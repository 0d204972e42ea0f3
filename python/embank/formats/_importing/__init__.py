"""The steps of an import that all formats share: from a `Source` to a checkpoint."""

"""The steps of an export that all formats share: from a checkpoint to filled files."""

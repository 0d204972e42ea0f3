"""Keeps tables in step with the checkpoints that a trainer writes itself, in any framework."""

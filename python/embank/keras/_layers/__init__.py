"""The layers, and the way from their ids to their outputs."""

"""Moves the embeddings of a `torch.nn` model into a store, and back."""

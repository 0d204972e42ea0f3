"""Keeps embank's tables in step with the checkpoints of Hugging Face's Trainer.

trainer = Trainer(model, args, callbacks=[embank.transformers.Checkpoints()])
"""

from embank.transformers._checkpoints import Checkpoints

__all__ = ["Checkpoints"]

"""Keeps embank's tables in step with Lightning's checkpoints.

trainer = Trainer(callbacks=[embank.lightning.Checkpoints()])
"""

from embank.lightning._checkpoints import Checkpoints, load

__all__ = ["Checkpoints", "load"]

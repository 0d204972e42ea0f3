"""Keeps embank's tables in step with Accelerate's `save_state` and `load_state`.

embank.accelerate.register(accelerator)
"""

from embank.accelerate._hooks import register

__all__ = ["register"]

"""Saves a store together with a trainer's state, and resumes a job from such a save."""

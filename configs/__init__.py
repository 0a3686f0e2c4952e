"""Hydra config groups: experiment, learner, search and budget."""

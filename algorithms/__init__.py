"""Learners and the task-batched engine under them. No Ray, MLflow, Hydra or files."""

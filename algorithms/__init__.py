"""Learners and the task-batched engine under them. PyTorch only: no Ray, MLflow, Hydra or files."""

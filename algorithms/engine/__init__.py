"""The fast kernels under `Network` and `descend`. No learner needs to know them."""

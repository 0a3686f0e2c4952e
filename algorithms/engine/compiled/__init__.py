"""The CPU's kernels that PyTorch lacks, written in Python and compiled by LLVM when first used."""

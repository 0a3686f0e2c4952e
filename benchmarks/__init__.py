"""Timings of Metatrail beside its peers. Run `python -m benchmarks [WORKLOAD ...]`."""

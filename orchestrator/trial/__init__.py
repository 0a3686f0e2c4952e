"""One trial, as a worker runs it."""

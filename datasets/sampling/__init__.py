"""Drawing tasks and episodes from a decoded data set."""

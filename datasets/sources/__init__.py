"""One small reader for each data set."""

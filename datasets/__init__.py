"""Images to tasks: sources, then Ray Data shards, then streams and episodes."""

"""Decoding images once, with Ray Data, into a cached shard."""

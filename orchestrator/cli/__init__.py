"""The `metatrail` command."""

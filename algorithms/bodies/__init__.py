"""The layers of a network before its head. Each kind of body is one file."""

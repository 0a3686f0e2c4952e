"""Labels from the names of folders. `tree.py` is the way in."""

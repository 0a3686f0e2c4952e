"""A user's own images. `collection.py` brings each source to one table, for `listing.py`."""

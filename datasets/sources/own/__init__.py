"""A user's own images, labelled by folders or by a table."""

"""Exported models, and using them on new images."""

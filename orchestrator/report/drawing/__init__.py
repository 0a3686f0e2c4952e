"""The report's pictures, and its templates."""

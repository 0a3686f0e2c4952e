"""The summary and the report, made from the store."""

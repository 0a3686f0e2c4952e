"""What is derived from the store and can be rebuilt from it: tables, the report, MLflow."""

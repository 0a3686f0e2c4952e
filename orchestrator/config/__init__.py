"""From KEY=VALUE arguments to a checked config. Imports neither PyTorch nor Ray."""

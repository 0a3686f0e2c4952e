"""Which trials to run next, and when to stop them."""

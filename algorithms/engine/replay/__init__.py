"""Steps that are recorded once, and then run without autograd."""

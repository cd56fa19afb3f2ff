"""The built-in training loop, and what the protocols that train share."""

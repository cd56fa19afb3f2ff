"""What every layer shares: errors, files, tensors and randomness. Nothing here is public."""

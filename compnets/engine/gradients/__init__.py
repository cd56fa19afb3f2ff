"""Taking gradients, and judging a backward pass."""

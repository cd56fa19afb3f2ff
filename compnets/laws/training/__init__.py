"""Laws about gradients, and about what training can reach."""

"""Which cases to try, and whether they were enough for a pass."""

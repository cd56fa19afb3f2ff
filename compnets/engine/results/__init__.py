"""What a check returns, and its text."""

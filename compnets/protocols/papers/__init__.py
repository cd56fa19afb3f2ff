"""The protocols that come from the four papers."""

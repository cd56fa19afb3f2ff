"""Learning from a few forwards what a model takes, returns and costs."""

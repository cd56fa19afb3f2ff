"""Laws about a model's own construction: composition, group tracking and channels."""

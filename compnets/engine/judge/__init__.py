"""A clause, one trial of it, and whether the gap between its sides is a fault."""

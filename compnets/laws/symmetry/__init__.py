"""Laws about what the output does when a group acts on the input."""

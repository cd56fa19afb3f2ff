"""From a name to a subject."""

"""Everything that must work on a card, in one command: `python -m tests.acceptance`."""

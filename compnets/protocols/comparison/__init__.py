"""Verdicts from runs that are already finished: a table of scores, a row a run."""

"""Verdicts from runs that are already finished: a table of scores, a row a run.

`sheet` reads the file as headings and cells. `columns` and `layouts` find the runs in it, by the user's flags
and a short list of usual names. `runs` gives each run one score, and names those that failed. `contrasts`
has the intervals, and `protocol` the verdict. A table that could be read in two ways is refused, with the
flags that settle it.
"""

"""Proving what an output may read.

`prove` is the way in. It runs two provers, which share no rule, so that each checks the other: `unbounded`
for every size and mask, and `bounded` at listed shapes. Where a proof fails, `aim` turns the failure into
cases for the search. Whatever a proof's truth rests on is in `trusted`.
"""

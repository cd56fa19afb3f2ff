"""The prover for every size and mask.

`tracer` runs the model's Python on blanks whose sizes are unknown, and `rules` turn its calls of torch into a
`graph` of index formulas (`terms`). `regions` does so for every way through the Python. `claims` states a law
as a tie between two runs, and `comparison` asks the `solver` whether their outputs can then differ.
"""

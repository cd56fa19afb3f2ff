"""`script:` targets: the model that an unchanged training script trains, with its first real call.

`running` runs the script as far as its first backward pass, and holds it there. `calls` records the calls of
modules on the way, and tells which of them led to that loss. `subject` makes a subject of one.
"""

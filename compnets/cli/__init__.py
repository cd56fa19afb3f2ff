"""The `compnets` command.

Each command is a file with `add_arguments(parser)` and `run(args)`, which returns the exit status. A file
imports the library inside its functions, so that `--help` waits for neither torch nor numpy.
"""

"""The law checks that ran in the current pytest test. The plugin reads them without importing torch."""

RESULTS: list[dict[str, str]] = []
OPTIONS = {"require_proof": False}  # what pytest's command line asks of every check

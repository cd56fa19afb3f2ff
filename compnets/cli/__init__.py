"""The `compnets` command and the pytest plugin."""

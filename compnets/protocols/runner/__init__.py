"""The one runner under every falsifier. docs/architecture.md walks through it."""

"""The search engine under every law. docs/architecture.md walks through it."""

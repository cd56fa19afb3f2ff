"""Held-out pairs on any labelled sequences."""

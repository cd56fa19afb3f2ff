"""Protocols for language models: scoring, leakage and phased training."""

"""Shrinking a failing trial, locating it, and saving it."""

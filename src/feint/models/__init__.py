"""Loads models of every format, and calls them in one way."""

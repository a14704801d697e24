"""Targets, measured beside peers. See docs/method.md."""

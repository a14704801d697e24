"""Targets, measured beside peers. See docs/figures.md."""

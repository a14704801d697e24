"""Whole tasks, from start to report."""

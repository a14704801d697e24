"""Threats: which changes to an input are allowed."""

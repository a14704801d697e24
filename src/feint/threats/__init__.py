"""Threats: which changes to an input are allowed."""

from feint.threats import audio, boxes, lp, tabular  # noqa: F401  (defining a threat registers it)

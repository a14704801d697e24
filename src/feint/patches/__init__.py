"""Printable patches that fool a model wherever they lie."""

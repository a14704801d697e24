"""Exact answers for tree ensembles."""

"""Runs a model for a search: margins and gradients, in batches, as quickly as is safe."""

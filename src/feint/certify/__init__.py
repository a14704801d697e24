"""Proofs that no allowed change fools a model."""

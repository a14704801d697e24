"""Stealth edits in language models."""

"""The targets for edited language models."""

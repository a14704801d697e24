"""Model, Threat and Goal: the three parts of every search, and what a search returns."""

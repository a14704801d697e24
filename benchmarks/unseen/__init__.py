"""Models of unfamiliar kinds, each with a truth of its own."""

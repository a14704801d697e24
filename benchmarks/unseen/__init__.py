"""Twenty models of kinds that the search was not tuned on, each with a truth of its own."""

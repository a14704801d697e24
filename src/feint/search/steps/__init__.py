"""The methods that the scheduler runs on a batch of candidates."""

"""Models, data and run folders, to and from files."""

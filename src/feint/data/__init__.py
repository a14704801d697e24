"""Loads data of every format, and cuts it into checked shards."""

"""Run folders: writing them safely, and the digests that identify a run."""

"""One page for one model, from several stored runs."""

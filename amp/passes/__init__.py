"""Transformations of recorded graphs, one to a file."""

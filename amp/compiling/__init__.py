"""This package records a call as a graph, replays it, and knows when the record still holds."""

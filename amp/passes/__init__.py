"""Each module here transforms a recorded graph, or the plan that is made from it."""

"""Audit a model's precision. `procedure.py` has the steps; a front end only runs the model."""

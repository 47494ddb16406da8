"""The precision audit. `procedure.py` has its steps; a front end only runs the model."""

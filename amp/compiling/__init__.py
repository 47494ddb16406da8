"""`compile`: recording a call, and knowing when the record still holds."""

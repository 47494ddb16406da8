"""Automatic mixed precision for plain NumPy."""

"""Samples, from arrays, files and photos."""

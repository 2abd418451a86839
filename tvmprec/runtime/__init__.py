"""The C runtime, and the Python loader, which needs only NumPy."""

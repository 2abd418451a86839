"""The order of the passes, and the building of a library."""

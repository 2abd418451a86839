"""The graph that passes read and write: Relax, with provenance and a few operators of our own."""

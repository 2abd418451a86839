"""From a fused function to a template's description of it."""

"""CPU templates, shared by every instruction set in `instructions`."""

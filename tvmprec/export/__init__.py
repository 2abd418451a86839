"""The program, its memory plan, its C source and linking."""

"""Autotuning: tasks, measuring, searching and logs."""

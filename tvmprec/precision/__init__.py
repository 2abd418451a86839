"""Statistics, ranges and the precision plan."""

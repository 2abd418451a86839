"""Whatever runs a library to decide something: ranges, a mix of precisions, errors, times."""

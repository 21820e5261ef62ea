"""Atomic writes, ownership of an output directory, and versioned formats."""

"""Converts the results of `segment` to the formats of other tools, without JAX."""

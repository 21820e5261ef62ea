"""The `compare` report: `runs` reads scored runs, `pairing` aligns them, and the rest renders them.

Comparing runs and mask directories does not import JAX.
"""

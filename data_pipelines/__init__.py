"""Files to NumPy and back: frames, masks and data sets. Nothing here imports JAX."""

"""Metrics, scoring, benchmark runs and their records. Scoring needs no JAX."""

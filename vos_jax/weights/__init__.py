"""Weights: the safetensors format, other projects' checkpoints, and where they are found."""

"""`sam2`: SAM 2.1 (Ravi et al. 2024) on the shared memory bank."""

from vos_jax.networks.sam2.network import Sam2

__all__ = ["Sam2"]

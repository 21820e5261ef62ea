"""`paper`: AFB-URR (Liang et al. 2020), as its authors released it."""

from vos_jax.networks.paper.network import Paper

__all__ = ["Paper"]

"""Figures of a tracker's internal state: `trace` records snapshots, and `draw_*` plots them."""

from vos_jax.inside.bank_figures import draw_bank, draw_bank_history, draw_bank_update
from vos_jax.inside.refinement_figures import draw_refinement, draw_uncertainty
from vos_jax.inside.tracing import Snapshot, trace

__all__ = [
    "Snapshot",
    "draw_bank",
    "draw_bank_history",
    "draw_bank_update",
    "draw_refinement",
    "draw_uncertainty",
    "trace",
]

"""The rows of the paper's Table 4 that change the loss or the refinement, for `configs/`."""

from typing import NamedTuple

from vos_jax.settings import make_unknown_name_error


class Ablation(NamedTuple):
    confidence_weight: float
    refine: bool  # `network.refine`
    reported: str  # the paper's score on DAVIS 2017 val


ABLATIONS = {
    "full": Ablation(0.5, True, "J&F 74.6, J 73.0, F 76.1"),
    "afb_only": Ablation(0.0, False, "J&F 70.2, J 68.5, F 72.0"),
    "confidence_loss": Ablation(0.5, False, "J&F 72.7, J 71.8, F 73.6"),
    "local_refinement": Ablation(0.0, True, "J&F 72.1, J 70.5, F 73.6"),
}


def get_ablation(variant: str) -> Ablation:
    """Returns the row named `variant`, or raises InputError."""
    if variant not in ABLATIONS:
        raise make_unknown_name_error("variant", variant, ABLATIONS)
    return ABLATIONS[variant]

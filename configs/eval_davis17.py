"""The paper's DAVIS 2017 val result (Table 1), and each row of its ablation study (Table 4).

    vos-jax evaluate --config configs/eval_davis17.py --root DAVIS --weights W --output DIR
    vos-jax evaluate --config configs/eval_davis17.py:latest --root DAVIS --weights W --output DIR

The paper reports J&F 74.6 without a variant; `VARIANTS` has the other scores. W is the `paper`
network trained on static images and then DAVIS 2017, unless a variant's comment says otherwise.
"""

from typing import Any

from ml_collections import ConfigDict

from vos_jax.settings import make_unknown_name_error
from vos_jax.training.ablations import ABLATIONS

ADAPTIVE = {"policy": "adaptive", "budget": 300_000, "merge_rate": 0.1, "merge_threshold": 0.95}

# name: (`bank.*`, `network.refine`, the paper's score)
VARIANTS: dict[str, tuple[dict[str, Any], bool, str]] = {
    # "full", "afb_only", "confidence_loss" and "local_refinement": W trained with that variant.
    **{name: (ADAPTIVE, row.refine, row.reported) for name, row in ABLATIONS.items()},
    "first": ({"policy": "first"}, True, "J&F 66.2, J 63.3, F 69.0"),
    "latest": ({"policy": "latest"}, True, "J&F 68.4, J 66.6, F 70.2"),
    "first_and_latest": (
        {"policy": "first_and_latest", "recent": 1},
        True,
        "J&F 73.1, J 71.4, F 74.9",
    ),
    "first_and_latest_five": (
        {"policy": "first_and_latest", "recent": 5},
        True,
        "J&F 71.6, J 69.7, F 73.6",
    ),
    # W trained on static images only.
    "pretrain_only": (ADAPTIVE, True, "J&F 60.9, J 59.0, F 62.9"),
    # Not in Table 4: STM's memory under this network.
    "every_fifth": (
        {"policy": "every_fifth", "budget": 300_000},
        True,
        "no score; STM's own network has J&F 71.6 in Table 1",
    ),
}


def get_config(variant: str = "full") -> ConfigDict:
    if variant not in VARIANTS:
        raise make_unknown_name_error("variant", variant, VARIANTS)
    bank, refine, reported = VARIANTS[variant]
    config = ConfigDict()
    config.dataset = "davis17"
    config.split = "val"
    config.reported = reported
    config.network = ConfigDict({"name": "paper", "short_side": 480, "refine": refine})
    config.bank = ConfigDict(bank)
    return config

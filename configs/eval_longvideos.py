"""The paper's Long Videos result (Table 3): J&F 83.3.

    vos-jax evaluate --config configs/eval_longvideos.py --root LONG --weights W --output DIR

W is the `paper` network trained on static images and then YouTube-VOS.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.dataset = "longvideos"
    config.split = "val"
    config.reported = "J&F 83.3, J 82.7, F 83.8"
    # Frames are never enlarged, so these keep their native size, as in the authors' run.
    config.network = ConfigDict({"name": "paper", "short_side": 2160, "refine": True})
    config.bank = ConfigDict(
        {"policy": "adaptive", "budget": 300_000, "merge_rate": 0.05, "merge_threshold": 0.95}
    )
    return config

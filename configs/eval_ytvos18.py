"""The paper's YouTube-VOS 2018 val result (Table 2): G 79.6.

    vos-jax evaluate --config configs/eval_ytvos18.py --root YTVOS --weights W --output DIR

W is the `paper` network trained on static images and then YouTube-VOS. That score needs
`valid_all_frames` in the root: without it, only every fifth frame is tracked. The ground truth is
on the benchmark's server, so this writes DIR/submission.zip.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.dataset = "ytvos18"
    config.split = "valid"
    config.reported = "G 79.6; J 78.8 seen, 74.1 unseen; F 83.1 seen, 82.6 unseen"
    config.network = ConfigDict({"name": "paper", "short_side": 495, "refine": True})
    config.bank = ConfigDict(
        {"policy": "adaptive", "budget": 300_000, "merge_rate": 0.05, "merge_threshold": 0.95}
    )
    return config

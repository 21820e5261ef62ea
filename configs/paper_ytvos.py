"""The paper's main training on YouTube-VOS 2018: 150 epochs of its 3,471 videos.

    python main.py train --config configs/paper_ytvos.py --weights runs/static --workdir runs/ytvos

The paper reports an overall 79.6 on its `valid`, whose ground truth is not public.
`paper_ytvos.py:holdout` holds out some training videos and validates on those.
"""

from ml_collections import ConfigDict

from vos_jax.settings import make_unknown_name_error

EPOCH = 3471  # clips
SPLITS = {"all": "train", "holdout": "train-rest"}


def get_config(variant: str = "all") -> ConfigDict:
    if variant not in SPLITS:
        raise make_unknown_name_error("variant", variant, SPLITS)
    config = ConfigDict()
    config.network = {"name": "paper", "short_side": 495}
    config.bank = {"merge_rate": 0.05}
    config.clips = 150 * EPOCH
    config.optimizer = {"learning_rate": 4e-6, "schedule": "halving", "decay_vectors": True}
    config.optimizer.halve_every = (config.get_ref("clips") + 4) // 5  # 30 epochs

    videos = {"dataset": "ytvos18", "root": "data/YouTube-VOS"}
    split = SPLITS[variant]
    config.sources = {"ytvos": {**videos, "split": split, "augment": {"crop_area": (0.3, 0.5)}}}
    if variant == "holdout":
        config.validation = {**videos, "split": "holdout", "every": 20_000}
        config.validation.root = config.sources.ytvos.get_oneway_ref("root")
    return config

"""A tiny `paper` network on synthetic discs: a complete short run, with no download.

python main.py train --config configs/smoke.py --workdir runs/smoke
"""

from ml_collections import ConfigDict, FieldReference


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.start_from = "random"
    config.network = {"name": "paper", "width": 4, "blocks": (1, 1, 1)}
    config.bank = {"budget": 600}
    config.clips = 800
    config.batch = 8
    config.clip = {"frames": 2, "size": 32, "max_objects": 2, "unroll": False}
    # Unrolled, this network diverges at the higher rate: it has no normalization.
    rate = FieldReference(3e-3) / (config.clip.get_ref("unroll") * 2 + 1)
    config.optimizer = {"learning_rate": rate, "schedule": "cosine", "max_gradient_norm": 1.0}
    config.sources = {"discs": {"dataset": "shapes", "split": "train"}}
    config.validation = {"dataset": "shapes", "split": "val", "every": 50}
    config.workers = 0
    config.log_every = 20
    config.checkpoint_every = 25
    config.keep_checkpoints = 3
    return config

"""The paper's main training on DAVIS17: 1,000 epochs of its 60 videos.

    python main.py train --config configs/paper_davis17.py --weights runs/static --workdir runs/dv17

The paper reports J&F 74.6 on DAVIS17 val. The run does not validate: selecting a checkpoint on the
reported split would bias that score. Evaluate its final weights with `eval_davis17.py`.

For a row of Table 4, add `:afb_only`, `:confidence_loss` or `:local_refinement` to the file's name,
and start from that variant's first stage.
"""

from ml_collections import ConfigDict

from vos_jax.training.ablations import get_ablation

EPOCH = 60  # clips


def get_config(variant: str = "full") -> ConfigDict:
    ablation = get_ablation(variant)
    config = ConfigDict()
    config.confidence_weight = ablation.confidence_weight
    config.network = {"name": "paper", "refine": ablation.refine}
    config.clips = 1000 * EPOCH
    config.optimizer = {"learning_rate": 4e-6, "schedule": "halving", "decay_vectors": True}
    config.optimizer.halve_every = (config.get_ref("clips") + 4) // 5  # 200 epochs
    config.sources = {"davis": {"dataset": "davis17", "root": "data/DAVIS", "split": "train"}}
    return config

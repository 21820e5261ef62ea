"""The paper's first stage: 12 epochs of clips made from its 136,032 static images.

    python main.py train --config configs/paper_static.py --workdir runs/static

The paper reports J&F 60.9 on DAVIS17 val after this stage. To train for a row of its Table 4, add
`:afb_only`, `:confidence_loss` or `:local_refinement` to the file's name, in both stages.
"""

from ml_collections import ConfigDict

from vos_jax.training.ablations import get_ablation

EPOCH = 136_032  # clips


def get_config(variant: str = "full") -> ConfigDict:
    ablation = get_ablation(variant)
    config = ConfigDict()
    config.start_from = "imagenet"
    config.confidence_weight = ablation.confidence_weight
    config.network = {"name": "paper", "refine": ablation.refine}
    config.clips = 12 * EPOCH
    config.optimizer = {"learning_rate": 1e-5, "schedule": "halving", "decay_vectors": True}
    config.optimizer.halve_every = (config.get_ref("clips") + 3) // 4  # 3 epochs

    augment = {"degrees": 20, "scale": (0.9, 1.1), "flip": 0.3, "hue": 0.03}
    augment["crop_aspect"] = (3 / 4, 4 / 3)
    roots = {
        "msra10k": "data/MSRA10K",
        "ecssd": "data/ECSSD",
        "pascal-s": "data/PASCAL-S",
        "voc": "data/VOC2012",
        "coco": "data/COCO",
    }
    config.sources = {
        name: {"dataset": name, "root": root, "augment": augment} for name, root in roots.items()
    }
    return config

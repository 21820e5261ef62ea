"""`paper` from ImageNet backbones on small crops: a short run for a CPU.

    python main.py train --config configs/paper_small.py:data --workdir runs/small

The variant is the directory that holds ECSSD, COCO and DAVIS. docs/training.md has the run's curve.
"""

from ml_collections import ConfigDict


def get_config(data: str = "data") -> ConfigDict:
    config = ConfigDict()
    config.start_from = "imagenet"
    config.network = {"name": "paper", "short_side": 192}
    config.clips = 800
    config.batch = 2
    config.clip = {"frames": 3, "size": 128, "max_objects": 1}
    config.optimizer = {
        "learning_rate": 1e-4,
        "backbone_factor": 0.1,
        "schedule": "cosine",
        "warmup": 100,
        "max_gradient_norm": 5.0,
        "decay_vectors": True,
    }

    image_augment = {"degrees": 20.0, "scale": (0.9, 1.1), "flip": 0.3, "hue": 0.03}
    config.sources = {
        "ecssd": {"dataset": "ecssd", "root": f"{data}/ECSSD", "augment": image_augment},
        "coco": {
            "dataset": "coco",
            "root": f"{data}/COCO",
            "weight": 3.0,
            "augment": image_augment,
        },
        "davis": {
            "dataset": "davis17",
            "root": f"{data}/DAVIS",
            "split": "train",
            "weight": 30.0,
            "max_gap": 4,
            "augment": {"crop_area": (0.2, 0.6)},
        },
    }
    config.validation = {"dataset": "davis17", "split": "val", "every": 200}
    config.validation.root = config.sources.davis.get_oneway_ref("root")
    config.workers = 1
    config.log_every = 10
    config.checkpoint_every = 50
    config.picture_every = config.get_oneway_ref("checkpoint_every")
    return config

"""Fine-tunes either network on your own sequences, annotated on as few frames as you like.

    python main.py train --config configs/finetune.py --workdir runs/mine \\
        --config.sources.mine.root=DIR

DIR holds JPEGImages/<sequence>/ and Annotations/<sequence>/. This trains the mask decoder and the
refinement of `sam2` as it tracks. For `paper`, use `finetune.py:paper` and give its `--weights`.

Every fourth annotated frame is held out for validation. The run exports the weights that validate
best, which may be the initial ones.
"""

from ml_collections import ConfigDict


def get_config(network: str = "sam2") -> ConfigDict:
    config = ConfigDict()
    config.network = {"name": network}
    config.clips = 200
    config.sources = {"mine": {"dataset": "folders", "root": ""}}
    config.optimizer = {"schedule": "cosine", "warmup": 10, "max_gradient_norm": 1.0}
    config.validation = {"hold_out": 4, "every": 50}
    config.export = "best"
    config.export_margin = 0.25
    config.log_every = 10
    config.checkpoint_every = 100
    if network == "sam2":
        config.start_from = "sam2"
        config.frozen = ("image_encoder", "skip*", "memory_*", "prompt_encoder")
        config.confidence_weight = 0.0  # SAM 2.1 was not trained with it
        config.losses = {"dice": 1.0, "predicted_iou": 1.0}
        config.clips = 20  # for one short sequence; raise it for more data
        config.optimizer.learning_rate = 3e-4
        config.optimizer.warmup = 4
        config.clip = {"unroll": True, "frames": 4, "truncate_every": 1, "size": None}
        # The window zooms in on the objects, and follows only small motion.
        crops = {"stretch": True, "crop_area": (0.6, 1.0), "crop_aspect": (0.8, 1.25)}
        config.sources.mine.augment = crops | {"degrees": 5.0, "shear": 3.0, "shift": 0.03}
    return config

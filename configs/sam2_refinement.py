"""Trains the refinement that the package ships, from scratch, on `sam2`'s own errors.

    python main.py train --config configs/sam2_refinement.py:data --workdir runs/head

The variant is the directory that holds DAVIS, ECSSD and COCO. The result is valid as `--weights`.
For Table 4's row without the confidence loss, add `--config.confidence_weight=0`.
"""

from ml_collections import ConfigDict

# The default's settings were tuned on these, so the refinement does not train on them.
HELD_OUT_SEQUENCES = ("bmx-bumps", "horsejump-low", "kite-walk", "scooter-gray", "swing", "walking")


def get_config(data: str = "data") -> ConfigDict:
    config = ConfigDict()
    config.start_from = "sam2"
    config.reset = ("refinement",)
    config.head = {"clips": 200, "patch": 64}
    config.clip = {"frames": 5, "size": None, "max_objects": 2}
    config.clips = 64_000  # patches
    config.batch = 16
    config.optimizer = {
        "learning_rate": 2e-3,
        "schedule": "cosine",
        "warmup": 1600,
        "max_gradient_norm": 1.0,
    }

    # Crops like the windows that follow the objects.
    video_crops = {"stretch": True, "crop_area": (0.25, 0.9), "crop_aspect": (0.5, 1.4)}
    small_motion = {"degrees": 5.0, "shear": 3.0, "shift": 0.03}
    image_crops = {"stretch": True, "crop_area": (0.7, 1.0), "crop_aspect": (0.8, 1.25)}
    config.sources = {
        "davis": {
            "dataset": "davis17",
            "root": f"{data}/DAVIS",
            "split": "train",
            "skip": HELD_OUT_SEQUENCES,
            "weight": 100.0,
            "max_gap": 2,
            "paste": 0.3,
            "augment": video_crops | small_motion,
        },
        "ecssd": {
            "dataset": "ecssd",
            "root": f"{data}/ECSSD",
            "paste": 0.4,
            "augment": image_crops,
        },
        # Its outlines are polygons, too coarse to give it a high weight.
        "coco": {"dataset": "coco", "root": f"{data}/COCO", "augment": image_crops},
    }
    config.log_every = 100
    return config

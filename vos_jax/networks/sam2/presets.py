"""`sam2`'s presets, and the locations of their tensors."""

from pathlib import Path
from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "sam2": {},
    "sam2-fast": {"network.side": 320, "network.zoom": 2.0, "bank.recent": 2},
    "sam2-best": {"network.size": "large", "network.side": 1024},
    "sam2-exact": {
        "network.side": 1024,
        "network.zoom": 1.0,
        "network.refine": False,
        "network.compete": False,
        "network.thin": False,
        "network.caution": 0.0,
        "network.check_colours": False,
        "bank.policy": "first_and_latest",
        "bank.recent": 6,
        "bank.pointers": 15,
    },
}

# Trained with configs/sam2_refinement.py. The NOTICE file beside it has its license.
REFINEMENT_WEIGHTS_PATH = Path(__file__).with_name("refinement.safetensors")

# By `network.size`. Pinned commits keep results reproducible, and let cached files load offline.
REPOSITORIES = {
    "tiny": "facebook/sam2.1-hiera-tiny@de431c4043854a71d8101e17995dfe596bf101a5",
    "small": "facebook/sam2.1-hiera-small@ee5bba1d82bb8749febdf90f45e84b687142ba03",
    "base_plus": "facebook/sam2.1-hiera-base-plus@b7320756a13354e7530a63935656d35b2f91a290",
    "large": "facebook/sam2.1-hiera-large@665f8e2ad61cf5f53d65644ff27c8ee525124610",
}

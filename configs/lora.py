"""LoRA (Hu et al. 2021) on the attention of `sam2`: a subclass that builds on its weights.

vos-jax train --config configs/lora.py --workdir runs/lora --config.sources.mine.root=DIR
vos-jax convert runs/lora merged.safetensors --import configs/lora.py --merge
"""

import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from vos_jax.cli.config import read_config
from vos_jax.networks import NETWORKS
from vos_jax.types import Variables

Sam2: Any = type(NETWORKS.create("sam2"))


@NETWORKS.register("lora")
@dataclasses.dataclass(frozen=True)
class Lora(Sam2):
    """Adds `down @ up`, of rank `rank`, to each kernel whose path matches the pattern `targets`."""

    rank: int = 8
    targets: str = r"(qkv_|query/|value/)kernel"

    def initial_variables(self, key: jax.Array) -> Variables:
        variables, adapters = super().initial_variables(key), {}
        for index, (path, x) in enumerate(flatten_dict(variables["params"], sep="/").items()):
            if x.ndim == 2 and re.search(self.targets, path):
                down = jax.random.normal(jax.random.fold_in(key, index), (len(x), self.rank))
                adapters[f"{path}/down"] = down / len(x) ** 0.5
                adapters[f"{path}/up"] = jnp.zeros((self.rank, x.shape[1]))
        params = variables["params"] | {"lora": unflatten_dict(adapters, sep="/")}
        return variables | {"params": params}

    def merge_variables(self, variables: Variables) -> Variables:
        """Returns the equivalent variables of `sam2`. `convert --merge` stores them."""
        params = flatten_dict(variables["params"])
        for path in [path[:-1] for path in params if path[0] == "lora" and path[-1] == "up"]:
            down, up = params.pop((*path, "down")), params.pop((*path, "up"))
            params[path[1:]] = params[path[1:]] + jnp.matmul(down, up, precision="highest")
        return variables | {"params": unflatten_dict(params)}

    def run(self, variables: Variables, *arguments: Any) -> Any:
        return super().run(self.merge_variables(variables), *arguments)


def get_config() -> dict[str, Any]:
    changes = {"network.name": "lora", "frozen": ("*", "!lora"), "clips": 200}
    changes |= {"optimizer.warmup": 10, "clip.truncate_every": None}
    return read_config("configs/finetune.py") | changes

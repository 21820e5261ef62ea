"""Times the compiled step on seeded weights, with a fixed number of entries in the bank.

python benchmarks/step.py --config.network.name=paper --objects 2 --entries 10000
"""

import argparse
import dataclasses
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import vos_jax
from vos_jax.cli.config import split_overrides
from vos_jax.diagnostics.seeded import make_seeded_weights
from vos_jax.inference import State
from vos_jax.model import Model
from vos_jax.ops.target import Target, use_device, use_target
from vos_jax.tracking.stepper import DeviceStepper
from vos_jax.types import Size, Variables


def set_entry_count(state: State, entries: int) -> State:
    """Marks the first `entries` rows of every slot as valid, and no others."""
    # Derived from the old arrays, so that they keep their device and nothing recompiles.
    valid = (state.bank.valid | True) & (jnp.arange(state.bank.capacity) < entries)
    return state.replace(bank=state.bank.replace(valid=valid), active=state.active | True)


def time_step(model: Model, size: Size, objects: int, entries: int, frames: int) -> float:
    """Returns a step's median seconds at the working `size`, with `entries` rows in each slot."""
    stepper = DeviceStepper(model, make_seeded_weights(model).variables, jax.local_devices()[0])

    @jax.jit
    def create_state() -> State:
        state = vos_jax.init(model, size, objects, fewest=objects)
        noise = jax.random.normal(jax.random.key(0), (state.bank.capacity, 1))
        noise_entries = {  # in one fused loop, which allocates no temporary
            name: x + jnp.sin(1e3 * noise * jnp.arange(x.shape[-1])).astype(x.dtype)
            for name, x in state.bank.entries.items()
        }
        if "count" in noise_entries:
            noise_entries["count"] += 2  # its logarithm is taken
        return state.replace(bank=state.bank.replace(entries=noise_entries))

    state, seconds = create_state(), []
    frame = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    for _ in range(1 + frames):  # the first one compiles
        state = jax.block_until_ready(set_entry_count(state, entries))
        start_time = time.perf_counter()
        with use_device(stepper.device):
            state, _ = jax.block_until_ready(stepper.run_step(state, jnp.asarray(frame), None))
        seconds.append(time.perf_counter() - start_time)
    return statistics.median(seconds[1:])


def count_operations(model: Model, size: Size, objects: int, entries: int) -> float | None:
    """Returns the floating-point operations of that step, with direct convolutions."""
    # XLA counts a loop's body once, so take the paths that have no loops.
    model = dataclasses.replace(model, bank=dataclasses.replace(model.bank, chunk=None))

    def run_step(variables: Variables, state: State, frame: jax.Array) -> object:
        bank = jax.tree.map(lambda x: x[:, :entries], state.bank)
        return vos_jax.step(model, variables, state.replace(bank=bank), frame)

    state = jax.eval_shape(lambda: vos_jax.init(model, size, objects, fewest=objects))
    arguments = make_seeded_weights(model).variables, state, np.zeros((*size, 3), np.uint8)
    # Only the CPU's compiler counts before compiling.
    with use_target(Target(is_cpu=False)), jax.default_device("cpu"):
        costs = jax.jit(run_step).lower(*arguments).cost_analysis()
    return (costs or {}).get("flops")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=2, default=(480, 854), metavar=("H", "W"))
    parser.add_argument("--objects", type=int, default=1)
    parser.add_argument("--entries", type=int, default=10_000, help="per slot")
    parser.add_argument("--frames", type=int, default=5)
    arguments, settings = split_overrides(sys.argv[1:])
    args = parser.parse_args(arguments)

    model = Model.from_settings(settings)
    size = model.network.working_size(tuple(args.size))
    seconds = time_step(model, size, args.objects, args.entries, args.frames)
    print(
        f"{model.network.name}, {model.network.dtype}, {size[0]}x{size[1]}, {args.objects} "
        f"object(s), on {jax.devices()[0].device_kind}: {seconds:.3f} s per frame"
    )


if __name__ == "__main__":
    main()

"""Times the product on JAX's default device, and prints a table. It needs an idle machine.

python benchmarks/speed.py [--rows paper segment] [--runs 3] [--dtype bfloat16]
"""

import argparse
import multiprocessing
import os
import platform
import re
import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax
import workloads
from footage import SIZES
from workloads import Timing

from vos_jax.runtime.compile_cache import enable_compile_cache

type Workload = Callable[[Path, str], Timing]  # takes an empty directory and a dtype

ROWS: dict[str, Workload] = {
    **{
        f"paper, {n} object(s)": partial(workloads.time_paper_step, object_count=n)
        for n in (1, 2, 3)
    },
    "paper, full bank": partial(workloads.time_paper_step, object_count=1, entry_count=120_000),
    "paper, training": workloads.time_train_step,
    "sam2, bare step": workloads.time_bare_step,
    "sam2, 5 objects, bare step": partial(workloads.time_bare_step, object_count=5),
    **{f"sam2, Tracker.step, {x}": partial(workloads.time_tracker_step, size=x) for x in SIZES},
    **{f"sam2, segment, {x}": partial(workloads.time_segment, size=x) for x in SIZES},
    "sam2, segment with the overlay": partial(workloads.time_segment, has_overlay=True),
    "sam2, evaluate": workloads.time_evaluate,
    "sam2-fast, segment": partial(workloads.time_segment, weights="sam2-fast"),
    "sam2-exact, segment": partial(workloads.time_segment, weights="sam2-exact"),
    "first launch": partial(workloads.time_launch, launch_count=1),
    "second launch": partial(workloads.time_launch, launch_count=2),
    "score": workloads.time_score,
    "compare": workloads.time_compare,
    "prepare": workloads.time_prepare,
    "convert": workloads.time_convert,
    "Tracker.save": workloads.time_tracker_save,
    "training input": workloads.time_training_input,
}


def run_in_subprocess[T](function: Callable[..., T], *arguments: object) -> T:
    """Calls `function` in a new process, which has the device and a peak memory counter alone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def measure_workload(workload: Workload, dtype: str) -> tuple[Timing, int]:
    """Returns the timing of `workload`, and the peak resident bytes of this process or a child."""
    enable_compile_cache()
    with tempfile.TemporaryDirectory() as directory:
        timing = workload(Path(directory), dtype)
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return timing, max(usage.ru_maxrss for usage in usages) * bytes_per_unit


def describe_hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    core_count = len(os.sched_getaffinity(0)) if names else os.cpu_count()
    host = f"{core_count} cores of {names[0] if names else platform.processor()}"
    return f"{jax.devices()[0].device_kind}; {host}; JAX {jax.__version__}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", default=[""], help="substrings of the rows' names")
    parser.add_argument("--runs", type=int, default=1, help="repetitions; the median is printed")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    args = parser.parse_args()
    names = [name for name in ROWS if any(substring in name for substring in args.rows)]
    if not names:
        parser.error(f"--rows matches none of: {'; '.join(ROWS)}")
    if args.runs < 1:
        parser.error("--runs must be at least 1")

    matmul, _ = run_in_subprocess(measure_workload, workloads.time_matmul, args.dtype)
    peak_flops = (matmul.operation_count or 0) / matmul.seconds
    hardware = run_in_subprocess(describe_hardware)
    print(f"{hardware}; {args.dtype}; matmul peak {peak_flops / 1e9:,.0f} GFLOP/s\n")
    print("| Workload | Seconds | Per | Peak host GB | GFLOP | Of the peak |\n" + "|---" * 6 + "|")
    samples: dict[str, list[tuple[Timing, int]]] = {name: [] for name in names}
    for name in names * args.runs:  # interleaved, so that drift affects all rows equally
        samples[name].append(run_in_subprocess(measure_workload, ROWS[name], args.dtype))
        if len(samples[name]) == args.runs:
            (seconds, unit, count), peak_bytes = sorted(samples[name])[args.runs // 2]
            flops = f"{count / 1e9:,.0f} | {count / seconds / peak_flops:.0%}" if count else " | "
            print(
                f"| {name} | {seconds:.3g} | {unit} | {peak_bytes / 1e9:.1f} | {flops} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

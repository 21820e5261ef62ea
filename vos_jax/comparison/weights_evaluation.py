"""Evaluates the weights among the inputs of `compare`, and caches the runs."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from data_pipelines.datasets import Dataset
from vos_jax.comparison.inputs import ComparisonInput
from vos_jax.comparison.runs import Run, read_run
from vos_jax.evaluation import benchmark, protocol
from vos_jax.evaluation.config import EvaluationConfig
from vos_jax.runtime.fingerprint import compute_fingerprint, describe_model
from vos_jax.weights.loading import load_weights
from vos_jax.weights.provenance import read_training_settings

_MAX_NAME_LENGTH = 80


def evaluate_weights(
    item: ComparisonInput,
    dataset: Dataset,
    config: EvaluationConfig,
    model_settings: Mapping[str, Any],
    cache_directory: Path,
) -> Run:
    """Evaluates weights, or resumes or reuses an earlier evaluation with the same fingerprint.

    Args:
      item: an input of the kind "weights".
      dataset: the sequences to track, which must have ground truth.
      config: its `flip`, `scales` and `metrics` are applied.
      model_settings: overrides of the network's and the bank's settings.
      cache_directory: receives the run, in the subdirectory `<name>-<fingerprint>`.
    """
    protocol.require_ground_truth(dataset, protocol.create_tasks(dataset))
    weights = load_weights(item.source, model_settings)
    options = benchmark.EvaluationOptions(config.flip, config.scales, metrics=config.metrics)
    fingerprint = compute_fingerprint(
        describe_model(weights.model, weights.digest()),
        vars(options),
        [dataset.name, dataset.root, dataset.split, [sequence.name for sequence in dataset]],
        *sorted(dataset.mask_options.items()),
    )
    safe_name = re.sub(r"[^\w@-]+", "-", item.name, flags=re.ASCII).strip("-")[:_MAX_NAME_LENGTH]
    output_directory = cache_directory / f"{safe_name}-{fingerprint[:8]}"
    print(f"evaluating {item.source} in {output_directory}", flush=True)
    training_settings = read_training_settings(item.source)
    benchmark.evaluate_dataset(weights, dataset, output_directory, options, training_settings)
    return read_run(output_directory, item.name)

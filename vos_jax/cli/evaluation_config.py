"""Reads an evaluation's `--config`, for `evaluate` and `compare`."""

import argparse
from typing import Any

from vos_jax import settings
from vos_jax.cli.config import read_settings
from vos_jax.evaluation.config import EvaluationConfig


def read_evaluation_config(args: argparse.Namespace) -> tuple[EvaluationConfig, dict[str, Any]]:
    """Returns the experiment that `--config` describes, and its network and bank settings."""
    model_settings, evaluation_settings = settings.split_settings(
        read_settings(args), "network", "bank"
    )
    return settings.override_settings(EvaluationConfig(), evaluation_settings), model_settings

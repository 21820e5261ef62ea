"""The settings of an evaluation, for `evaluate`, `compare` and validation."""

import dataclasses

from vos_jax.settings import check_setting


@dataclasses.dataclass(frozen=True)
class EvaluationConfig:
    """The settings of an evaluation's `--config`, other than those of the network and the bank.

    Attributes:
      dataset: the default for `--dataset`.
      split: the default for `--split`.
      reported: the published score of this experiment, printed after the measured one.
      flip: see `EvaluationOptions`.
      scales: see `EvaluationOptions`.
      metrics: the default for `--metrics`.
    """

    dataset: str | None = None
    split: str | None = None
    reported: str | None = None
    flip: bool = False
    scales: tuple[float, ...] = (1.0,)
    metrics: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class EvaluationOptions:
    """How sequences are tracked and scored.

    Attributes:
      flip: whether to also track the horizontally flipped video.
      scales: the multiples of the network's working size to track at.
      temporal: whether to also measure temporal stability T.
      boxes: whether objects start from the bounding boxes of their first masks.
      batch_size: the sequences whose steps run as one batch; None chooses it.
      clicks: the number of simulated clicks that each object starts from; None for no clicks.
      metrics: the names of registered metrics to compute beside the benchmark's.
    """

    flip: bool = False
    scales: tuple[float, ...] = (1.0,)
    temporal: bool = False
    boxes: bool = False
    batch_size: int | None = None
    clicks: int | None = None
    metrics: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_setting(min(self.scales, default=0) > 0, "scales", self.scales, "positive numbers")
        is_valid = self.batch_size is None or 1 <= self.batch_size <= 64
        check_setting(is_valid, "--batch-size", self.batch_size, "from 1 to 64")
        if self.clicks is not None:
            check_setting(1 <= self.clicks <= 20, "--clicks", self.clicks, "from 1 to 20")
            check_setting(not self.boxes, "--clicks", self.clicks, "omitted with --boxes")

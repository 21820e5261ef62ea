"""The settings of the data sets that a run trains and validates on."""

import dataclasses

from data_pipelines.datasets import Dataset, open_dataset
from data_pipelines.datasets.shapes import make_shapes_dataset
from data_pipelines.errors import InputError, prefix_errors
from data_pipelines.sampling.augment import Augmentation


@dataclasses.dataclass(frozen=True)
class DatasetConfig:
    """A selection of sequences from a data set.

    Attributes:
      dataset: a name that `open_dataset` accepts, or "shapes", which is synthetic.
      root: the data set's directory.
      split: the name of the split.
      sequences: the sequences to include; empty includes all.
      skip: the sequences to exclude.
    """

    dataset: str = ""
    root: str = ""
    split: str = "all"
    sequences: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()

    def open(self, section: str) -> Dataset:
        """Lists the sequences. `section` is the dotted name of these settings, for messages."""
        if self.dataset == "shapes":
            dataset = make_shapes_dataset(self.split)
        elif self.root:
            with prefix_errors(section):
                dataset = open_dataset(self.dataset, self.root, self.split)
        else:
            raise InputError(f"{self.dataset} needs a directory: pass --config.{section}.root=DIR")
        dataset.select_sequences(self.skip)  # raises for a mistyped name
        included = dataset.select_sequences(self.sequences)
        sequences = tuple(sequence for sequence in included if sequence.name not in self.skip)
        if not sequences:
            raise InputError(f"{section}.skip leaves no sequence")
        return dataclasses.replace(dataset, sequences=sequences)


@dataclasses.dataclass(frozen=True)
class TrainingDatasetConfig(DatasetConfig):
    """The `sources.<name>.*` settings: a data set to train on, and how its clips are sampled.

    Attributes:
      weight: how often each of its sequences is sampled, relative to those of other sources.
      max_gap: see `clips.choose_frames`.
      paste: the fraction of clips into which an object from another clip is pasted.
      augment: the ranges of the random transforms.
    """

    weight: float = 1.0
    max_gap: int | None = None
    paste: float = 0.0
    augment: Augmentation = dataclasses.field(default_factory=Augmentation)

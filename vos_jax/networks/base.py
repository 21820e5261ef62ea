"""The interface between a network and the generic tracking, training and weights code."""

import abc
import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from data_pipelines.errors import InputError
from vos_jax import matching
from vos_jax.bank import Bank
from vos_jax.networks.shared_traces import share_traces
from vos_jax.networks.state_dict import Shapes, StateDictMapping
from vos_jax.networks.training_mode import apply_layers
from vos_jax.ops.precision import Precision
from vos_jax.policies import Policy
from vos_jax.registry import Registrable, Registry
from vos_jax.slots import Slots
from vos_jax.types import Size, Variables

CELL_SIDE = 16  # the side of one entry's grid cell in pixels, unless `Network.grid` is overridden


class Memory(struct.PyTreeNode):
    """The state from earlier frames that a network can read."""

    bank: Bank
    state: Any  # the network state: a pytree of [slot, ...]
    frame: Array  # int32: the index of the current frame
    policy: Policy = struct.field(pytree_node=False)
    # False if the current frame is known at trace time to have no input mask.
    may_have_input_mask: bool = struct.field(pytree_node=False, default=True)

    def read(
        self,
        slot: Array,
        queries: Array,
        tokens: Callable[[Bank], matching.Tokens],
        extra: matching.Tokens | None = None,
        usage_stride: int = 1,
    ) -> matching.Readout:
        """Attends to one slot of the bank, with the policy's read settings.

        Args:
          slot: int32 scalar.
          queries: [query, channel].
          tokens: computes the keys and values of a chunk of the slot's rows.
          extra: additional tokens to attend to.
          usage_stride: count the hits of every n-th query only.
        """
        return matching.read_bank(
            self.bank,
            slot,
            queries,
            tokens,
            extra=extra,
            chunk=self.policy.chunk,
            top_k=self.policy.top_k,
            usage_threshold=self.policy.usage_threshold,
            usage_stride=usage_stride,
        )


class Prediction(NamedTuple):
    """The output of `Network.predict` for one frame."""

    logits: Array  # float32 [1 + object, y, x] at the frame's size; the background is first
    hits: Array  # int32 [slot, row]: how often each entry was used
    details: dict[str, Array]  # auxiliary outputs, for `memorize` and for inspection
    trust: Array | float = 1.0  # [slot], in [0, 1]: the network's confidence in each mask
    presence: Array | None = None  # [slot]: the probability that the object is in the frame
    candidates: Array | None = None  # [slot, candidate, y, x]: logits, the chosen mask first
    ungated_logits: Array | None = None  # [object, y, x]: also for objects predicted to be absent


class BackboneCheckpoint(NamedTuple):
    """A pretrained safetensors file that initializes each of `Network.backbones`."""

    source: str  # a path or an `hf://` address
    mapping: StateDictMapping


@dataclasses.dataclass(frozen=True)
class Network(Registrable, abc.ABC):
    """A network's settings (`network.*`), and the pure functions `encode`, `predict`, `memorize`.

    The Flax module, `layers`, processes one frame and one slot. The methods here map it over the
    slots, and compute slot-independent values once.

    Attributes:
      dtype: the activations' dtype. Weights stay float32.
      precision: of the products in tracking. "auto" uses an accelerator's bfloat16 matrix units,
        and "highest" keeps float32 operands exact.
      remat: recompute activations in the backward pass, to save memory.
      has_background: whether the background has a slot, before those of the objects.
      has_independent_objects: whether to run the network on one slot at a time, without a
        background slot. Each object then has its own window, and objects may overlap. `memorize`
        receives the other objects as background, and all `details` must be [slot, ...].
      merge_on: the key of the entry array by which entries are compared.
      merge_in_place: whether only entries at the same position may merge.
      backbones: the modules of `layers` that train at the backbone learning rate.
      tracking_settings: the dotted names of the settings that do not affect the training loss
        without `clip.unroll`, and so may change when such a run resumes. `adapt_for_training` must
        set them to constants.
      legacy_settings: by dotted name, the value of a setting in files that were stored before it
        existed, if that is not its default. A subclass adds to those of its base classes.
      presets: by `--weights` name, the settings to use with `get_pretrained_source`. Not inherited.
      small_settings: by dotted name, a small configuration for `vos-jax check --quick` and tests.
      seeded_settings: by dotted name, the settings with which seeded weights predict masks.
      seeded_means: by Flax path, the means of seeded tensors that must not be centered on 0.
      weights_hint: where to get weights, for the error about a network that has no preset.
      state_dict_mapping: the format of another project's checkpoints that load as this network.
      imagenet_backbone: the checkpoint for `start_from="imagenet"`.
    """

    has_background: ClassVar[bool]
    has_independent_objects: ClassVar[bool] = False
    merge_on: ClassVar[str]
    merge_in_place: ClassVar[bool] = False
    backbones: ClassVar[tuple[str, ...]] = ()
    tracking_settings: ClassVar[tuple[str, ...]] = ()
    legacy_settings: ClassVar[Mapping[str, Any]] = {}
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    small_settings: ClassVar[Mapping[str, Any]] = {}
    seeded_settings: ClassVar[Mapping[str, Any]] = {}
    seeded_means: ClassVar[Mapping[str, float]] = {}
    weights_hint: ClassVar[str] = "Train it, and pass the work directory as --weights"
    state_dict_mapping: ClassVar[StateDictMapping | None] = None
    imagenet_backbone: ClassVar[BackboneCheckpoint | None] = None

    dtype: Literal["float32", "bfloat16"] = "float32"
    remat: bool = False
    precision: Precision = "auto"

    @property
    @abc.abstractmethod
    def layers(self) -> nn.Module:
        """The Flax module. Calling it on a frame must create every parameter."""

    @abc.abstractmethod
    def default_policy(self) -> Policy:
        """Returns the memory policy to use if `bank.policy` is not set."""

    @abc.abstractmethod
    def working_size(self, size: Size) -> Size:
        """Returns the size to which frames of `size` (height, width) are resized."""

    @abc.abstractmethod
    def resized(self, scale: float) -> Self:
        """Returns a copy whose resolution is about `scale` times this network's."""

    @abc.abstractmethod
    def blank_entry(self) -> dict[str, Array]:
        """Returns one entry filled with zeros. Each array is [channel]."""

    @abc.abstractmethod
    def encode(self, variables: Variables, frame: Array) -> Any:
        """Returns a pytree of the features of `frame`, which is RGB [y, x, 3] in [0, 1]."""

    @abc.abstractmethod
    def predict(
        self, variables: Variables, features: Any, memory: Memory, slots: Slots
    ) -> Prediction:
        """Segments one frame.

        Args:
          variables: the weights.
          features: from `encode`.
          memory: the state before this frame.
          slots: the slots to segment. The logits of inactive slots must be `ABSENT`.
        """

    @abc.abstractmethod
    def memorize(
        self,
        variables: Variables,
        features: Any,
        prediction: Prediction,
        memory: Memory,
        slots: Slots,
        given: Array,
    ) -> tuple[dict[str, Array], Any]:
        """Returns the frame's entries, each [slot, cell, channel], and the next network state.

        Args:
          variables: the weights.
          features: from `encode`.
          prediction: from `predict`, with any input masks applied to its logits.
          memory: the state before this frame.
          slots: the slots to write.
          given: bool [slot], the slots with an input mask in this frame.
        """

    def keeps(self, entries: dict[str, Array], prediction: Prediction) -> Array | bool:
        """Returns bool [slot, cell]: the `entries` to write. Those of input masks always are."""
        return True

    @property
    def min_retained_fraction(self) -> float:
        """An object is absent if its `presence` times the part of its mask that it wins is less."""
        return 0.0

    def prune_state(self, memory: Memory, is_contradicted: Array) -> Any:
        """Returns the network state without what the policy has dropped from the bank.

        Args:
          memory: the bank and the state after the write of `memory.frame`.
          is_contradicted: bool [slot], the slots whose earlier frames an input mask has cleared.
        """
        return memory.state

    def migrate_state(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """Converts the NumPy arrays of a stored network state, by path, to the current layout."""
        return tensors

    def supervise(
        self,
        variables: Variables,
        features: Any,
        prediction: Prediction,
        slots: Slots,
        is_visible: Array,
    ) -> tuple[Array, dict[str, Array]]:
        """Returns the logits [1 + object, y, x] for the mask losses, and scalar auxiliary losses.

        `clip.unroll` does not call this. It uses `details["ungated_logits"]`, if there are any.

        Args:
          variables: the weights.
          features: from `encode`.
          prediction: from `predict`.
          slots: the slots in use.
          is_visible: bool [object], the objects in the frame's ground truth.
        """
        return prediction.logits, {}

    def adapt_for_training(self) -> Self:
        """Returns the network that the loss uses: a copy with constant `tracking_settings`."""
        return self

    def view_size(self, size: Size) -> Size:
        """Returns the size of the image that `encode` receives, for the working size `size`.

        If it differs from `size`, the step crops that image from a window around the objects.
        """
        return size

    def has_window(self, size: Size) -> bool:
        """Returns whether the step crops windows from frames of the working size `size`."""
        return self.view_size(size) != size

    def get_min_window_size(self, size: Size) -> tuple[float, float]:
        """Returns the height and width of the smallest window, in pixels of the working `size`."""
        return self.view_size(size)

    def grid(self, size: Size) -> Size:
        """Returns the (rows, columns) of the entries of an image that `encode` receives."""
        return -(-size[0] // CELL_SIDE), -(-size[1] // CELL_SIDE)

    def initial_state(self, slots: int) -> Any:
        """Returns the network state before the first frame: a pytree of [slots, ...]."""
        return {}

    def initial_variables(self, key: Array) -> Variables:
        """Returns weights initialized from the random `key`."""
        frame = jnp.zeros((*self.view_size(self.working_size((32, 32))), 3))
        return dict(self.layers.init(key, frame))

    def get_pretrained_source(self) -> str:
        """Returns the path or `hf://` address of the tensors that `presets` use."""
        raise InputError(f"network.name={self.name} has no published weights")

    def get_bundled_weights_path(self) -> Path | None:
        """Returns a safetensors file of the modules in `state_dict_mapping.missing_modules`.

        Its tensors are named by Flax path. Returns None if these settings use no such module.
        """
        return None

    def run(self, variables: Variables, method: str, *arguments: Any) -> Any:
        """Calls a method of `layers`, under `jax.checkpoint` if `remat` is set.

        A method with a `train` parameter receives whether this is a training step. In one, the
        layers also have random keys and mutable collections: see `training_mode`.

        Args:
          variables: the weights.
          method: the method's name.
          *arguments: its arguments, each a pytree of arrays.
        """
        function = functools.partial(apply_layers, self.layers, method)
        with share_traces(self.get_repeated_modules()):
            return (jax.checkpoint(function) if self.remat else function)(variables, *arguments)

    def get_repeated_modules(self) -> tuple[type[nn.Module], ...]:
        """Returns the `repeated_modules` of the class of `layers`, for `share_traces`.

        They apply to no subclass of the network or of `layers`. A subclass may change single
        modules with `nn.intercept_methods`, which a shared trace would bypass.
        """
        has_own_layers = "layers" in vars(type(self))
        return vars(type(self.layers)).get("repeated_modules", ()) if has_own_layers else ()


class CoarseToFineNetwork(Network):
    """A network that decodes logits at stride 4, and refines them from the image alone.

    Its `refinement` module can train separately, on patches of cached logits (`head.clips`).

    Attributes:
      refinement_python_module: the dotted name of the Python module that only the refinement uses.
        Editing it does not invalidate the cached logits.
    """

    refinement_python_module: ClassVar[str | None] = None

    @property
    @abc.abstractmethod
    def has_refinement(self) -> bool:
        """Whether these settings enable the `refinement` module."""

    @abc.abstractmethod
    def get_coarse_tracking_settings(self, side: int) -> dict[str, Any]:
        """Returns the model settings that track `side` x `side` clips without the refinement."""

    @abc.abstractmethod
    def get_coarse_logits(self, details: Mapping[str, Array]) -> tuple[Array, Array]:
        """Returns the logits [object, y / 4, x / 4] and presence (bool [object]) in `details`."""

    @abc.abstractmethod
    def upsample_and_refine_logits(
        self, variables: Variables, image: Array, coarse_logits: Array, present_slots: Slots
    ) -> tuple[Array, Array]:
        """Upsamples logits to the image's size, and refines them if `has_refinement`.

        Args:
          variables: the weights.
          image: RGB [y, x, 3] in [0, 1].
          coarse_logits: [object, y / 4, x / 4].
          present_slots: the objects that are present. The others get `ABSENT` logits.

        Returns:
          The logits [1 + object, y, x], and the uncertainty [y / 2, x / 2] that gates the
          refinement (Eq. 12 of AFB-URR).
        """


class PointLabel(enum.IntEnum):
    """The type of a prompt point. But for `PADDING`, it is a row of SAM 2.1's point embedding."""

    PADDING = -1
    NEGATIVE = 0
    POSITIVE = 1
    TOP_LEFT = 2
    BOTTOM_RIGHT = 3


class PromptableNetwork(CoarseToFineNetwork):
    """A network whose pretrained weights segment one image from a box or points."""

    @classmethod
    @abc.abstractmethod
    def create_prompt_network(cls, tracking_network: Network) -> "PromptableNetwork":
        """Returns the network that decodes prompts for `tracking_network`, of any class."""

    @abc.abstractmethod
    def get_prompt_shapes(self) -> Shapes:
        """Returns the shapes, by Flax path, of the tensors that only `decode_prompt` uses."""

    @abc.abstractmethod
    def decode_prompt(
        self,
        variables: Variables,
        features: Any,
        points: Array,
        labels: Array,
        previous_logits: Array | None,
    ) -> Array:
        """Returns one object's logits [y / 4, x / 4]. Coordinates are (x, y) in [0, 1].

        Args:
          variables: the weights, including the tensors of `get_prompt_shapes`.
          features: from `encode`; or, with `previous_logits`, also from `condition_features`.
          points: float32 [point, 2].
          labels: int32 [point], each a `PointLabel`.
          previous_logits: [y / 4, x / 4], a mask that the points refine; or None.
        """

    @abc.abstractmethod
    def condition_features(
        self, variables: Variables, features: Any, memory: Memory, slot: Array
    ) -> tuple[Any, Array]:
        """Returns `features` after reading one object's memory, and its logits [y / 4, x / 4].

        Args:
          variables: the weights, including the tensors of `get_prompt_shapes`.
          features: from `encode`.
          memory: the state before this frame.
          slot: int32 scalar, the object's slot.
        """


NETWORKS = Registry[Network]("network.name", "NETWORKS")

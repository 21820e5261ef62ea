"""Other projects' state dicts, read without PyTorch."""

import dataclasses
import re
import sys
import zlib
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from tests.helpers.tiny import TINY, make_tiny_weights
from vos_jax import InputError, Model, Weights, load_weights
from vos_jax.cli import main
from vos_jax.diagnostics.seeded import make_seeded_tensor
from vos_jax.networks.paper.key_mappings import AUTHORS_MAPPING
from vos_jax.networks.sam2.key_mappings import META_MAPPING, TRANSFORMERS_MAPPING
from vos_jax.weights.loading import load_imagenet_backbones, load_prompt_weights
from vos_jax.weights.pytorch import read_pth
from vos_jax.weights.storage import compute_digest, get_prompt_shapes

SAM2_SETTINGS = {name: x for name, x in TINY["sam2"].items() if name != "network.size"}


def save_state_dict(path, state_dict):
    safetensors.numpy.save_file({key: x.copy() for key, x in state_dict.items()}, path)
    return path


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (
            lambda state_dict: state_dict.pop("decoder.RF3.convFS.bias"),
            "decoder.RF3.convFS.bias is missing",
        ),
        (
            lambda state_dict: state_dict.update(
                {"decoder.convFM.weight": np.zeros((16, 32, 3, 3))}
            ),
            r"decoder.convFM.weight has the shape \(16, 32, 3, 3\), not \(16, 64, 3, 3\)",
        ),
        (
            lambda state_dict: state_dict.update({"encoder_q.res4.6.conv1.weight": np.zeros(1)}),
            "encoder_q.res4.6.conv1.weight is not part of this network",
        ),
    ],
)
def test_invalid_state_dict_error_names_the_tensor(mutate, message, tmp_path):
    state_dict = AUTHORS_MAPPING.to_torch(make_tiny_weights("paper").tensors())
    mutate(state_dict)
    with pytest.raises(
        InputError, match=rf"a\.safetensors, read as an AFB-URR .*: tensor {message}"
    ):
        load_weights(save_state_dict(tmp_path / "a.safetensors", state_dict), TINY["paper"])


def test_skipped_module_may_be_missing(tmp_path):
    tensors = make_tiny_weights("paper").tensors()
    remaining_tensors = {
        name: x for name, x in tensors.items() if not name.startswith("params/key/")
    }
    path = save_state_dict(tmp_path / "a.safetensors", AUTHORS_MAPPING.to_torch(remaining_tensors))
    assert (
        load_weights(path, TINY["paper"], skip=["key"]).tensors().keys() == remaining_tensors.keys()
    )


def test_imagenet_weights_replace_only_the_backbones(tmp_path):
    initial_tensors = make_tiny_weights("paper").tensors()
    mapping = Model.from_settings(TINY["paper"]).network.imagenet_backbone.mapping
    encoder = {name: x + 1 for name, x in initial_tensors.items() if "/query_encoder/" in name}
    state_dict = {name: x.copy() for name, x in mapping.to_torch(encoder).items()}
    safetensors.numpy.save_file(state_dict | {"fc.bias": np.zeros(9)}, path := tmp_path / "resnet")
    for name, x in load_imagenet_backbones(make_tiny_weights("paper"), str(path)).tensors().items():
        query_name = name.replace("/memory_encoder/", "/query_encoder/")
        np.testing.assert_array_equal(x, encoder.get(query_name, initial_tensors[name]), name)


def test_network_without_imagenet_backbone_is_rejected():
    with pytest.raises(InputError, match=r"ImageNet backbones are for paper.*, not sam2"):
        load_imagenet_backbones(make_tiny_weights("sam2"))


def make_sam2_tensors():
    """Returns the tensors of a published checkpoint: those for prompts, and no refinement."""
    weights = make_tiny_weights("sam2")
    prompt_shapes = get_prompt_shapes(weights.model.network)
    tensors = {name: x for name, x in weights.tensors().items() if "/refinement/" not in name}
    return tensors | {path: make_seeded_tensor(path, x) for path, x in prompt_shapes.items()}


def convert_to_meta_format(tensors):
    state_dict = META_MAPPING.to_torch(tensors)
    rows = state_dict.pop("sam_prompt_encoder.point_embed.weight")[:, None]
    key = "sam_prompt_encoder.point_embeddings.{}.weight"
    return state_dict | {key.format(label): row for label, row in enumerate(rows)}


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "model."])
@pytest.mark.parametrize("convert", [TRANSFORMERS_MAPPING.to_torch, convert_to_meta_format])
def test_sam2_checkpoint_gets_its_size_and_the_bundled_refinement(convert, prefix, tmp_path):
    tensors = make_sam2_tensors()
    state_dict = {prefix + key: x for key, x in convert(tensors).items()}
    save_state_dict(tmp_path / "a.safetensors", state_dict)
    weights = load_weights(tmp_path, SAM2_SETTINGS)
    assert weights.model == make_tiny_weights("sam2").model
    bundled_tensors = safetensors.numpy.load_file(weights.model.network.get_bundled_weights_path())
    np.testing.assert_equal(weights.tensors(), tensors | bundled_tensors)


def test_meta_keys_are_those_that_its_code_saves():
    """The CRC is from a SAM 2.1-tiny that Meta's code saved, without its `no_mem_pos_enc`."""
    keys = set(convert_to_meta_format(make_sam2_tensors()))
    # The indices are removed, because the toy size has fewer blocks and layers.
    patterns = sorted(
        {re.sub(r"(trunk\.blocks|^memory_attention\.layers)\.\d+", r"\1", x) for x in keys}
    )
    assert zlib.crc32(" ".join(patterns).encode()) == 0xDE805309


@pytest.mark.parametrize("convert", [TRANSFORMERS_MAPPING.to_torch, convert_to_meta_format])
def test_only_a_whole_sam_2_0_checkpoint_gets_zeros(convert, tmp_path):
    tensors = make_sam2_tensors()
    new_paths = [path for path in tensors if re.search("pointer_age|occluded", path)]
    old_tensors = {path: x for path, x in tensors.items() if path not in new_paths}
    path = save_state_dict(tmp_path / "a.safetensors", convert(old_tensors))
    loaded = load_weights(path, SAM2_SETTINGS).tensors()
    assert [loaded[name].any() for name in new_paths] == [False] * 3
    save_state_dict(path, convert(old_tensors | {new_paths[0]: tensors[new_paths[0]]}))
    with pytest.raises(InputError, match="is missing"):
        load_weights(path, SAM2_SETTINGS)


def test_bfloat16_checkpoint_loads(tmp_path):
    tensors = {path: x.astype(jnp.bfloat16) for path, x in make_sam2_tensors().items()}
    path = save_state_dict(tmp_path / "a.safetensors", convert_to_meta_format(tensors))
    loaded = load_weights(path, SAM2_SETTINGS).tensors()
    np.testing.assert_equal(loaded, loaded | {k: x.astype(np.float32) for k, x in tensors.items()})


def test_converted_weights_decode_prompts_with_their_own_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr("vos_jax.weights.hub.download_weights", pytest.fail)
    tensors, output_path = make_sam2_tensors(), tmp_path / "out.safetensors"
    path = save_state_dict(tmp_path / "a.safetensors", convert_to_meta_format(tensors))
    flags = [f"--config.{name}={value}" for name, value in SAM2_SETTINGS.items()]
    assert main(["convert", str(path), str(output_path), *flags]) == 0
    weights = load_weights(output_path)
    prompt_weights = load_prompt_weights(weights)
    assert prompt_weights.model.network == dataclasses.replace(weights.model.network, side=1024)
    expected = {path.replace("prompts/", "params/"): x for path, x in tensors.items()}
    np.testing.assert_equal(prompt_weights.tensors(), prompt_weights.tensors() | expected)
    # Trackers and runs of releases that dropped the prompt tensors store this digest.
    variables = {name: weights.variables[name] for name in ("params", "constants")}
    assert weights.digest() == compute_digest(Weights(weights.model, variables).tensors())


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("fc.weight", r"unknown layout, with the tensor fc\.weight.*Meta.*AFB-URR"),
        ("image_encoder.trunk.blocks.0.gain", "unknown layout: its image encoder, with 1 blocks"),
        ("layer1.0.bn1.bias", "ResNet-50, which cannot track.*imagenet:FILE"),
    ],
)
def test_unknown_layout_is_named(key, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_weights(save_state_dict(tmp_path / "a.safetensors", {key: np.zeros(3)}))


def test_legacy_pytorch_format_is_read_without_pytorch(monkeypatch):
    """`torch.save` wrote the file, with `_use_new_zipfile_serialization=False`."""
    monkeypatch.setitem(sys.modules, "torch", None)
    state_dict = read_pth(Path(__file__).with_name("legacy_format.pt"))
    np.testing.assert_equal(state_dict, {"weight": np.arange(6.0).reshape(2, 3).T})

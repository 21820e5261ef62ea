"""`.pth` files."""

import numpy as np
import pytest

from tests.helpers.tiny import TINY, make_tiny_weights
from tests.parity.seeded_weights import make_seeded_state_dict
from vos_jax import InputError, Model, load_weights
from vos_jax.cli import main
from vos_jax.weights.files import read_tensors

pytestmark = pytest.mark.torch
both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])

AUTHORS_MAPPING = Model.from_settings(TINY["paper"]).network.state_dict_mapping


def save_pth(path, state_dict, **options):
    """Saves a checkpoint with the structure that the authors' training code writes."""
    import torch

    model = {name: torch.tensor(x) for name, x in state_dict.items()}
    optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)]).state_dict()
    checkpoint = {"epoch": 3, "model": model, "optimizer": optimizer, "loss": np.float64(0.1)}
    torch.save(checkpoint | {"seed": 1}, path, **options)
    return path


def test_convert_keeps_every_tensor_of_an_authors_checkpoint(tmp_path):
    state_dict, output_path = make_seeded_state_dict(), tmp_path / "out.safetensors"
    pth_path = save_pth(tmp_path / "a.pth", state_dict)
    assert main(["convert", str(pth_path), str(output_path), "--config.bank.merge_rate=0.05"]) == 0
    weights = load_weights(output_path)
    assert weights.digest() == load_weights(pth_path).digest()
    assert weights.model.bank.merge_rate == 0.05
    restored = AUTHORS_MAPPING.to_torch(weights.tensors())
    unused_count = 4  # each encoder's ImageNet mean and standard deviation
    assert len(restored) == sum(x.ndim > 0 for x in state_dict.values()) - unused_count
    for name, tensor in restored.items():
        np.testing.assert_array_equal(tensor, state_dict[name])


def test_legacy_pth_format_loads(tmp_path):
    weights = make_tiny_weights("paper")
    state_dict = AUTHORS_MAPPING.to_torch(weights.tensors())
    pth_path = save_pth(tmp_path / "a.pth", state_dict, _use_new_zipfile_serialization=False)
    assert load_weights(pth_path, TINY["paper"]).digest() == weights.digest()


@both_formats
def test_dtypes_views_and_parameters_are_read_as_pytorch_holds_them(is_zip, tmp_path):
    import torch

    base = torch.arange(24.0).reshape(2, 3, 4)
    state_dict = torch.nn.BatchNorm2d(3).state_dict(keep_vars=True)
    state_dict |= {"view": base[1, 1:, ::2], "permuted": base.permute(2, 0, 1), "empty": base[:0]}
    for name in ("float64", "float16", "bfloat16", "int32", "int16", "int8", "uint8", "bool"):
        state_dict[name] = base.to(getattr(torch, name))
    checkpoint = {"state_dict": {f"module.{key}": x for key, x in state_dict.items()}, "seeds": {1}}
    torch.save(checkpoint, path := tmp_path / "a.pth", _use_new_zipfile_serialization=is_zip)
    expected = {key: x.detach().float().numpy() for key, x in state_dict.items()}
    np.testing.assert_equal(read_tensors(str(path))[0], expected)


def test_modified_pth_fails_its_checksum(tmp_path):
    path = save_pth(tmp_path / "a.pth", {"x": np.full(99, 0.1)})
    path.write_bytes(path.read_bytes().replace(np.full(9, 0.1).tobytes(), bytes(72), 1))
    with pytest.raises(InputError, match=r"a\.pth.*damaged"):
        load_weights(path)


@pytest.mark.parametrize("fraction", [0, 0.001, 0.6])
@both_formats
def test_truncated_pth_error_names_the_file(fraction, is_zip, tmp_path):
    path = save_pth(
        tmp_path / "a.pth", {"x": np.zeros(9999)}, _use_new_zipfile_serialization=is_zip
    )
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(InputError, match=r"a\.pth.*damaged"):
        load_weights(path)


@both_formats
def test_pth_that_would_run_code_is_rejected(is_zip, tmp_path):
    import torch

    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": FileCreator()}, tmp_path / "a.pth", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(InputError, match="could run code"):
        load_weights(tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()

"""Malformed files in `torch.save`'s legacy format. No test here needs PyTorch."""

import pickle

import numpy as np
import pytest

from vos_jax import InputError, load_weights
from vos_jax.weights.pytorch import read_pth


def encode_value(value):
    """Returns the pickle opcodes that push `value`, without the protocol and stop opcodes."""
    return pickle.dumps(value, protocol=2)[2:-1]


def write_legacy_file(path, offset, shape, strides, count=6, stored_count=None):
    """Writes a state dict with one view of a float32 storage that holds 0 to `count` - 1."""
    storage = [encode_value("storage"), b"ctorch\nFloatStorage\n"]
    storage += map(encode_value, ("key", "cpu", count, None))
    tensor = [b"ctorch._utils\n_rebuild_tensor_v2\n((", *storage, b"tQ"]
    tensor += [*map(encode_value, (offset, shape, strides, False, None)), b"tR"]
    header = [pickle.dumps(x, protocol=2) for x in (0x1950A86A20F9469CFC6C, 1001, {})]
    state_dict = [b"\x80\x02}", encode_value("x"), *tensor, b"s."]
    stored_count = count if stored_count is None else stored_count
    values = [stored_count.to_bytes(8, "little"), np.arange(count, dtype="<f4").tobytes()]
    path.write_bytes(b"".join([*header, *state_dict, pickle.dumps(["key"], protocol=2), *values]))
    return path


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        ((1, (2, 2), (1, 3)), [[1, 4], [2, 5]]),
        ((5, (), ()), 5),
        ((4, (2, 2), (0, 1)), [[4, 5], [4, 5]]),
        ((0, (0, 2), (2, 1), 0), np.empty((0, 2))),
    ],
    ids=["last element", "scalar", "expanded", "empty"],
)
def test_valid_view_is_read(view, expected, tmp_path):
    actual = read_pth(write_legacy_file(tmp_path / "a.pth", *view))["x"]
    np.testing.assert_array_equal(actual, np.asarray(expected, np.float32), strict=True)


MALFORMED_VIEWS = {
    "offset past the end": (1, (2, 3), (3, 1)),
    "scalar past the end": (6, (), ()),
    "negative offset": (-1, (), ()),
    "negative size": (0, (-1,), (1,)),
    "negative stride": (5, (3,), (-1,)),
    "stride past the end": (0, (2, 3), (4, 1)),
    "stride that overflows int64": (0, (5,), (2**60,)),
    "missing stride": (0, (2, 3), (3,)),
    "fractional size": (0, (2.5,), (1,)),
    "empty storage": (0, (4,), (1,), 0),
    "smaller stored count": (0, (2,), (1,), 6, 5),
    "larger stored count": (0, (2,), (1,), 6, 2**62),
}


@pytest.mark.parametrize("view", MALFORMED_VIEWS.values(), ids=MALFORMED_VIEWS)
def test_malformed_view_is_an_input_error(view, tmp_path):
    with pytest.raises(InputError, match=r"a\.pth.*damaged"):
        load_weights(write_legacy_file(tmp_path / "a.pth", *view))


def test_expanded_view_is_not_materialized(tmp_path):
    path = write_legacy_file(tmp_path / "a.pth", 0, (2**25, 2**25), (0, 0))
    assert read_pth(path)["x"].shape == (2**25, 2**25)

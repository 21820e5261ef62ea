import importlib
import linecache
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from data_pipelines.storage.atomic import write_file_atomically
from vos_jax import Model
from vos_jax.policies import POLICIES
from vos_jax.runtime import source_hash
from vos_jax.runtime.fingerprint import compute_fingerprint
from vos_jax.runtime.source_hash import compute_source_hash

ROOT = Path(__file__).parents[2]
HEADER = (
    "import dataclasses\nfrom vos_jax import Model\nBase = type(Model.from_settings({}).network)\n"
)


def hash_network(network_class):
    return compute_source_hash(Model(network_class(), POLICIES.create("latest")))


@pytest.mark.parametrize(
    ("file", "is_covered"),
    [
        *[(name.replace(".", "/") + ".py", True) for name in source_hash._ENTRY_MODULES],
        ("vos_jax/networks/paper/resnet.py", True),
        ("vos_jax/ops/convolution.py", True),
        ("data_pipelines/masks/reader.py", True),
        ("data_pipelines/video/frames.py", True),
        ("vos_jax/training/loop.py", False),
        ("vos_jax/cli/evaluate.py", False),
    ],
)
def test_hash_covers_the_project_files_that_determine_masks(monkeypatch, file, is_covered):
    model, read_bytes = Model.from_settings({}), Path.read_bytes
    expected = compute_source_hash(model)
    suffixes = {ROOT / file: b"\nEDITED = 1\n"}
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path) + suffixes.get(path, b""))
    assert (ROOT / file).is_file()
    assert (compute_source_hash(model) != expected) == is_covered


def test_hash_ignores_an_excluded_module(monkeypatch):
    model, read_bytes = Model.from_settings({}), Path.read_bytes
    expected = compute_source_hash(model, ["vos_jax.matching"])
    suffixes = {ROOT / "vos_jax/matching.py": b"\nEDITED = 1\n"}
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path) + suffixes.get(path, b""))
    assert compute_source_hash(model, ["vos_jax.matching"]) == expected


@pytest.mark.parametrize(
    ("statement", "helper_file"),
    [
        ("import user_helper", "user_helper.py"),
        ("from user_package import helper", "user_package/helper.py"),
        ("import user_package.indirect", "user_package/helper.py"),
        ("from user_package.indirect import *", "user_package/__init__.py"),
        ("from user_namespace.helper import SCALE", "user_namespace/helper.py"),
        ("importlib.import_module('user_helper')", "user_helper.py"),
    ],
)
def test_hash_follows_a_users_imports_without_running_them(
    tmp_path, monkeypatch, statement, helper_file
):
    files = {
        "user_network.py": f"{HEADER}class Custom(Base):\n    def predict(self): pass\n"
        f"if False:\n    {statement}\n",
        "user_package/__init__.py": "",
        "user_package/indirect.py": "from . import helper",
        "user_unused.py": "",
        helper_file: "SCALE = 1",
    }
    for name, source in files.items():
        write_file_atomically(tmp_path / name, source.encode())
    monkeypatch.syspath_prepend(tmp_path)
    try:
        network_class = importlib.import_module("user_network").Custom
        expected = hash_network(network_class)
        importlib.import_module("user_unused")
        (tmp_path / helper_file).write_text('"""A docstring."""\n\nSCALE = (1)  # a comment\n')
        assert hash_network(network_class) == expected
        (tmp_path / helper_file).write_text("SCALE = 2")
        assert hash_network(network_class) != expected
        assert not {"user_helper", "user_package"} & sys.modules.keys()
    finally:
        for name in ("user_network", "user_unused"):
            sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "definition",
    [
        "class Custom(Base):\n    layers = property(lambda _: VALUE)",
        "class Custom(Base):\n    def predict(self):\n        'DOCSTRING'\n        return VALUE",
        "class Custom(Base):\n    has_background = VALUE",
        "class Custom(Base):\n    predict = staticmethod(lambda: VALUE)",
        "@dataclasses.dataclass(frozen=True)\nclass Custom(Base):\n    gain: int = VALUE",
        "def get_scale(): return VALUE\nclass Custom(Base):\n    def predict(_): get_scale()",
    ],
)
@pytest.mark.parametrize("is_notebook", [False, True])
def test_hash_covers_a_class_in_a_config_or_a_notebook(
    tmp_path, monkeypatch, definition, is_notebook
):
    def hash_definition(value, docstring):
        source = HEADER + definition.replace("VALUE", value).replace("DOCSTRING", docstring)
        if not is_notebook:
            (tmp_path / "config.py").write_text(source)
            return hash_network(runpy.run_path(str(tmp_path / "config.py"))["Custom"])
        monkeypatch.setitem(sys.modules, "notebook_main", module := type(sys)("notebook_main"))
        entry = (len(source), None, source.splitlines(keepends=True), "cell-1")
        monkeypatch.setitem(linecache.cache, "cell-1", entry)  # as IPython does
        exec(compile(source, "cell-1", "exec"), vars(module))
        return hash_network(module.Custom)

    assert hash_definition("1", "a") == hash_definition("1", "b") != hash_definition("2", "a")


def test_fingerprint_separates_values_and_ignores_key_order():
    array = np.zeros((2, 3), np.uint8)
    inputs = [(b"a", b"b"), (b"ab",), ("ab",), (array,), (array.reshape(3, 2),), (None,), ()]
    assert len({compute_fingerprint(*values) for values in inputs}) == len(inputs)
    assert compute_fingerprint({"a": 1, "b": (2,)}) == compute_fingerprint({"b": [2], "a": 1})

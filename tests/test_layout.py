"""The package structure. Imports are read from the source, so those inside functions count too."""

import ast
import graphlib
import itertools
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# No layer may import an earlier one, directly or through a module that is in no layer.
LAYERS = [
    ("vos_jax.notebook",),
    ("vos_jax.cli",),
    ("vos_jax.diagnostics",),
    ("vos_jax.training", "vos_jax.comparison", "vos_jax.export"),
    ("vos_jax.evaluation", "vos_jax.inside", "vos_jax.segmentation"),
    ("vos_jax.tracking",),
    ("vos_jax.weights",),
    ("vos_jax.inference",),
    ("vos_jax.networks",),
    ("vos_jax.matching", "vos_jax.policies"),
    ("vos_jax.bank",),
    ("vos_jax.ops",),
]
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for package in ("vos_jax", "data_pipelines")
    for file in (ROOT / package).rglob("*.py")
}


def iterate_imports(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                assert name in FILES or node.module != "vos_jax", f"{file} re-imports {name}"
                yield name if name in FILES else node.module


def get_component(module):
    """Returns the module's subpackage, or the module if it is directly in a top-level package."""
    return ".".join(module.split(".")[:2])


# `vos_jax` itself imports its public names only on first use.
MODULES = {name: set(iterate_imports(file)) for name, file in FILES.items()} | {"vos_jax": set()}
COMPONENTS = {get_component(name): set() for name in MODULES}
for name, imports in MODULES.items():
    COMPONENTS[get_component(name)] |= set(map(get_component, imports)) - {get_component(name)}


def find_transitive_imports(component):
    reached = {component}
    while new := {other for name in reached for other in COMPONENTS.get(name, ())} - reached:
        reached |= new
    return reached


def test_there_is_no_cycle_among_modules_or_among_packages():
    for graph in (MODULES, COMPONENTS):
        graphlib.TopologicalSorter(graph).prepare()  # raises with the cycle


def test_no_layer_imports_an_earlier_one():
    assert set(itertools.chain(*LAYERS)) <= COMPONENTS.keys()
    for earlier, later in itertools.combinations(LAYERS, 2):
        for component in later:
            assert not find_transitive_imports(component) & set(earlier), component


def test_data_pipelines_imports_neither_jax_nor_vos_jax():
    for name, imports in MODULES.items():
        if name.startswith("data_pipelines"):
            assert not {"jax", "flax", "vos_jax"} & {x.split(".")[0] for x in imports}, name


@pytest.mark.parametrize("network", ["paper", "sam2"])
def test_only_its_own_package_imports_a_network(network):
    package = f"vos_jax.networks.{network}"
    assert package in FILES
    scripts = [*ROOT.glob("benchmarks/*.py"), *ROOT.glob("configs/*.py")]
    for file in [*FILES.values(), *scripts]:
        if file.parent != FILES[package].parent:
            assert not re.search(rf"networks(\.| import .*\b){network}\b", file.read_text()), file


def test_no_private_module_of_a_library_is_imported():
    for name, imports in MODULES.items():
        assert not [x for x in imports if "._" in x], name


@pytest.mark.parametrize("package", ["vos_jax", "data_pipelines"])
def test_a_top_level_package_has_at_most_ten_modules(package):
    assert len(list((ROOT / package).glob("*.py"))) <= 10

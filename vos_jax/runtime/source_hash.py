"""A hash of the source code that determines a model's masks.

The hash covers the syntax tree, without comments and docstrings, of the project's tracking modules,
of the files that define the model's classes, and of every project or user module that those import.
Imports are read from the source and never executed, so the hash does not depend on what else the
process has imported. Installed libraries are not covered.
"""

import ast
import dataclasses
import functools
import hashlib
import importlib.util
import inspect
import linecache
import pkgutil
import sys
import sysconfig
import types
from collections.abc import Collection, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple

from vos_jax import networks
from vos_jax.model import Model

_PROJECT_ROOT = Path(__file__).resolve().parents[2]
_PROJECT_PACKAGES = ("vos_jax", "data_pipelines")
# The modules that turn input files into masks. They are read as text, not imported.
_ENTRY_MODULES = (
    "vos_jax.tracking.tracker",
    "vos_jax.segmentation.job",
    "vos_jax.evaluation.tracking",
    "vos_jax.evaluation.boxes",
)
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_LITERAL_TYPES = (bool, int, float, complex, str, bytes, type(None))


class _Module(NamedTuple):
    name: str  # dotted; for a package, followed by ".__init__"
    path: Path


class _ResolvedImport(NamedTuple):
    modules: tuple[_Module, ...]  # the files that the import would execute
    submodule_directories: list[str]


class _ParsedSource(NamedTuple):
    digest: str
    imports: tuple[str, ...]  # dotted names that may be modules; relative ones start with a dot


def compute_source_hash(model: Model, exclude_modules: Collection[str] = ()) -> str:
    """Returns the SHA-256, in hexadecimal, of the code that determines the masks of `model`.

    Args:
      model: its network and policy may be a user's classes, from a module, a config or a notebook.
      exclude_modules: dotted names of modules whose edits must not change the hash. The modules
        that they import are still covered.
    """
    collector = _SourceCollector()
    for name in _ENTRY_MODULES:
        collector.add_import(name)
    # These are imported by discovery, and one network may predict masks from boxes for another.
    for module_info in pkgutil.iter_modules(networks.__path__, f"{networks.__name__}."):
        collector.add_import(module_info.name)
    for cls in (type(model.network), type(model.bank)):
        collector.add_value(cls, is_model_class=True)
    digests = collector.fileless_digests | {
        digest
        for module, digest in collector.module_digests.items()
        if module.name not in exclude_modules
    }
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()


class _SourceCollector:
    """Collects the digests of source files, following their imports."""

    def __init__(self) -> None:
        self.module_digests: dict[_Module, str] = {}
        self.fileless_digests: set[str] = set()  # of notebook cells, and of values outside a module
        self._visited_values: dict[int, object] = {}
        self._resolved_imports: dict[tuple[str, Path | None], _ResolvedImport] = {}
        # Covered even if installed in site-packages. The model's classes add their packages.
        self._covered_packages = set(_PROJECT_PACKAGES)

    def add_import(self, name: str, directory: Path | None = None) -> None:
        """Adds the module `name` and its parent packages, unless they belong to a library.

        Args:
          name: an absolute dotted name. Trailing parts that are not modules are ignored.
          directory: searched after `sys.path`, as it is for `--import` and `--config`.
        """
        is_project_module = name.partition(".")[0] in _PROJECT_PACKAGES
        for module in self._resolve_import(name, None if is_project_module else directory).modules:
            self._add_module(module)

    def add_value(self, value: object, label: str = "", is_model_class: bool = False) -> None:
        """Adds the code that defines a class, a function or a module, or else a literal's value."""
        if isinstance(value, _LITERAL_TYPES):
            self.fileless_digests.add(_hash_text(f"{label}={value!r}"))
            return
        if id(value) in self._visited_values:
            return
        self._visited_values[id(value)] = value
        match value:
            case type():
                self._add_class(value, is_model_class)
            case types.FunctionType():
                self._add_function(value)
            case types.ModuleType():
                self.add_import(value.__name__)
            case property(fget=function) | functools.cached_property(func=function):
                self.add_value(function, label)
            case functools.partial():
                self.add_value((value.func, value.args, value.keywords), label)
            case tuple() | list():
                for index, item in enumerate(value):
                    self.add_value(item, f"{label}[{index}]")
            case dict():
                self.add_value(list(value.items()), label)
        if callable(value):  # staticmethod, classmethod, jax.jit and functools.wraps
            self._add_wrapped(value)
        elif isinstance(value, classmethod):
            self.add_value(value.__func__)

    def _add_wrapped(self, wrapper: object) -> None:
        if not isinstance(wrapper, type) and hasattr(wrapper, "__wrapped__"):
            self.add_value(wrapper.__wrapped__)

    def _add_class(self, cls: type, is_model_class: bool) -> None:
        for base in cls.__mro__:
            package = base.__module__.partition(".")[0]
            if package in sys.stdlib_module_names and package != "__main__":
                continue
            module = _get_imported_module(base.__module__)
            if is_model_class and module:
                self._covered_packages.add(package)
            if module:
                self._add_module(module)
            # A config's module is discarded after it runs and a notebook has no file, so the
            # members locate the code. A factory can also pass in members from another file.
            for name, member in vars(base).items():
                is_metadata = name.startswith(("__", "_abc_")) and not callable(member)
                if not is_metadata and (module is None or inspect.isroutine(member)):
                    self.add_value(member, f"{base.__qualname__}.{name}")
            if module is None and dataclasses.is_dataclass(base):
                self.add_value([field.name for field in dataclasses.fields(base)], "fields")

    def _add_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        # A method that `dataclasses` generated has the globals of its class, and no file name.
        for file in (code.co_filename, function.__globals__.get("__file__")):
            if file and Path(file).is_file():
                module = _get_imported_module(function.__globals__.get("__name__", ""))
                path = Path(file).resolve()
                self._add_module(module if module and module.path == path else _Module("", path))
                return
        # `dataclasses` compiles its methods from a string, and renames them.
        is_generated = code.co_filename == "<string>" and function.__qualname__ != code.co_qualname
        if not is_generated:
            self._add_code(code, function)

    def _add_code(self, code: types.CodeType, function: types.FunctionType) -> None:
        """Adds a function that has no file, and the global variables that it refers to."""
        if source := "".join(linecache.getlines(code.co_filename)):  # a notebook cell
            parsed = _parse_source(source.encode())
            self.fileless_digests.add(parsed.digest)
            for name in parsed.imports:
                self.add_import(name)
        else:
            literals = [x for x in code.co_consts if isinstance(x, (*_LITERAL_TYPES, tuple))]
            self.fileless_digests.add(_hash_text(repr((code.co_code, code.co_names, literals))))
        for name in code.co_names:
            if name in function.__globals__:
                self.add_value(function.__globals__[name], name)
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                self._add_code(constant, function)

    def _resolve_import(self, name: str, directory: Path | None) -> _ResolvedImport:
        """Finds the files of `import name` without executing any, and searches once per name."""
        if (name, directory) not in self._resolved_imports:
            parent, _, last_part = name.rpartition(".")
            modules: tuple[_Module, ...] = ()
            if parent:
                modules, directories = self._resolve_import(parent, directory)
                spec = PathFinder.find_spec(last_part, directories)
            else:
                spec = _find_top_level_spec(name, directory)
            if spec and spec.origin and Path(spec.origin).is_file():
                modules += (_create_module(name, spec.origin),)
            directories = list(spec.submodule_search_locations or ()) if spec else []
            self._resolved_imports[name, directory] = _ResolvedImport(modules, directories)
        return self._resolved_imports[name, directory]

    def _add_module(self, module: _Module) -> None:
        package = module.name.partition(".")[0]
        if module in self.module_digests:
            return
        if package not in self._covered_packages and _is_library_file(module.path):
            return
        parsed = _parse_source(module.path.read_bytes())
        self.module_digests[module] = parsed.digest
        parent = module.name.rpartition(".")[0]
        for name in (parent, *parsed.imports):
            level = len(name) - len(name.lstrip("."))
            if not name or level > module.name.count("."):
                continue
            absolute_name = importlib.util.resolve_name(name, parent)
            # The project never imports a user's module by name.
            if package not in _PROJECT_PACKAGES or absolute_name.startswith(_PROJECT_PACKAGES):
                self.add_import(absolute_name, module.path.parent)


def _get_imported_module(name: str) -> _Module | None:
    """Returns the module `name` of `sys.modules`, if it was loaded from a file."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return _create_module(name, file) if file and Path(file).is_file() else None


def _create_module(name: str, file: str) -> _Module:
    path = Path(file).resolve()
    return _Module(f"{name}.__init__" if path.stem == "__init__" else name, path)


def _find_top_level_spec(name: str, directory: Path | None) -> ModuleSpec | None:
    """Searches `sys.path` and then `directory`. Returns None for the standard library."""
    if not name.isidentifier() or name in sys.stdlib_module_names:
        return None
    if name in _PROJECT_PACKAGES:
        return PathFinder.find_spec(name, [str(_PROJECT_ROOT)])
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    return importlib.util.find_spec(name) or PathFinder.find_spec(name, [str(directory or "")])


def _is_library_file(path: Path) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or path.is_relative_to(_STANDARD_LIBRARY)


@functools.lru_cache(maxsize=1024)
def _parse_source(source: bytes) -> _ParsedSource:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # a compiled extension, or a module that cannot be imported
        return _ParsedSource(hashlib.sha256(source).hexdigest(), ())
    imports: list[str] = []
    # Most nodes are expressions, which matter only if one is a dynamic import.
    has_dynamic_import = b"import_module" in source or b"__import__" in source
    for node in ast.walk(tree) if has_dynamic_import else _iterate_statements(tree):
        imports += _list_imported_names(node)
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_inert_statement(statement)]
    # Unlike `ast.dump`, `ast.unparse` does not depend on the node fields of a Python release.
    return _ParsedSource(_hash_text(ast.unparse(tree)), tuple(imports))


def _iterate_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Yields `node` and its descendants, except those in expressions."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _iterate_statements(child)


def _list_imported_names(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names=aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases, level=level):
            prefix = "." * level + (f"{module}." if module else "")
            return [prefix + alias.name for alias in aliases]
        case ast.Call(
            func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
            args=[ast.Constant(value=str(name)), *_],
        ):
            return [name]
    return []


def _is_inert_statement(statement: ast.stmt) -> bool:
    """Returns whether `statement` is a docstring, `...` or `pass`."""
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_constant or isinstance(statement, ast.Pass)


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()

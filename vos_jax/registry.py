"""Maps names to classes, so that settings and stored files can select a class without code."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from data_pipelines.errors import InputError
from vos_jax.settings import get_inherited_fields, make_unknown_name_error

_UNREGISTERED_PREFIX = "unregistered:"


class Registrable:
    """Base class of networks and policies.

    A subclass does not inherit `name`: settings stored under the parent's name would load as the
    parent. Until it is registered, its name is `unregistered:MODULE.CLASS`.
    """

    name: ClassVar[str]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = f"{_UNREGISTERED_PREFIX}{cls.__module__}.{cls.__qualname__}"


class Registry[T: Registrable]:
    """The subclasses of `T` that a setting can select.

    Attributes:
      setting: the dotted name of that setting, such as "bank.policy".
      variable_name: the name by which users import this registry, for error messages.
    """

    def __init__(self, setting: str, variable_name: str) -> None:
        self.setting = setting
        self.variable_name = variable_name
        self._classes: dict[str, type[T]] = {}

    def register[C: type](self, name: str) -> Callable[[C], C]:
        """Returns a class decorator that registers the class as `name`."""

        def add_class(cls: C) -> C:
            cls.name = name  # type: ignore[attr-defined]
            self._classes[name] = cls
            return cls

        return add_class

    def __iter__(self) -> Iterator[type[T]]:
        return iter(self._classes.values())

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._classes

    def create(self, name: str) -> T:
        """Instantiates the class registered as `name`, with its default settings."""
        self.check_registered(str(name))
        if name not in self:
            error = make_unknown_name_error(self.setting, str(name), self._classes)
            raise InputError(f"{error} (if it is your own, import its file: --import FILE.py)")
        cls = self._classes[name]
        for field in get_inherited_fields(cls, cls.__mro__[1]) & vars(cls).keys():
            raise InputError(
                f"{cls.__name__}.{field} has no effect: give it a type annotation, and decorate "
                "the class with @dataclasses.dataclass(frozen=True)"
            )
        return cls()

    def create_replacement(self, name: str, current: T) -> T:
        """Instantiates the class registered as `name`, to replace `current`.

        A subclass of the class of `current` keeps its settings, except the fields that it
        redeclares. Any other class gets its defaults.
        """
        cls = type(self.create(name))
        inherited_fields = get_inherited_fields(cls, type(current))
        return cls(**{field: getattr(current, field) for field in inherited_fields})

    def check_registered(self, name: str) -> None:
        """Raises InputError if `name` is the placeholder name of an unregistered class."""
        if name.startswith(_UNREGISTERED_PREFIX):
            raise InputError(
                f"the class {name.removeprefix(_UNREGISTERED_PREFIX)} is not registered, so "
                f"{self.setting} cannot name it in a stored file; register it with "
                f'@{self.variable_name}.register("NAME")'
            )

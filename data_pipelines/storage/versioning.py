"""The version check and the migrations of every stored format."""

import dataclasses
from collections.abc import Callable
from typing import Any

from data_pipelines.errors import InputError

type Record = dict[str, Any]  # decoded JSON


@dataclasses.dataclass(frozen=True)
class StoredFormat:
    """A format whose JSON record has an integer "version", counted from 1.

    Attributes:
      name: the format's name in error messages, such as "saved tracker".
      migrations: `migrations[i]` converts a record of version `i + 1` to version `i + 2`. Appending
        one raises the version that `add_version` writes.
    """

    name: str
    migrations: tuple[Callable[[Record], Record], ...] = ()

    @property
    def version(self) -> int:
        return 1 + len(self.migrations)

    def add_version(self, record: Record) -> Record:
        """Returns `record` with the current version as its first key."""
        return {"version": self.version} | {k: v for k, v in record.items() if k != "version"}

    def migrate_record(self, record: object) -> Record:
        """Converts a stored `record` to the current version. Verify checksums before this.

        Raises:
          InputError: if `record` has no valid version, or one newer than this release reads.
        """
        version = record.get("version") if isinstance(record, dict) else None
        if not isinstance(record, dict) or type(version) is not int or version < 1:
            raise InputError(f"it has no valid version: it is damaged, or is not a {self.name}")
        if version > self.version:
            raise InputError(
                f"its {self.name} format version is {version}, and this release reads up to "
                f"{self.version}; upgrade vos-jax"
            )
        for migrate in self.migrations[version - 1 :]:
            record = migrate(record)
        return self.add_version(record)

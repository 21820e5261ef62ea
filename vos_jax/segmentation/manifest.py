"""`segment.jsonl`: the command that wrote an output directory, and the files that it wrote.

The first line is a JSON header. Each later line is an entry, `[relative path, CRC-32]`, which is
appended before its file is written. A killed run therefore leaves no unlisted file. The entry of a
frame's id map has a third item, the frame's record.
"""

import dataclasses
import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from data_pipelines.errors import InputError
from data_pipelines.storage.versioning import Record, StoredFormat

type Entry = tuple[str, int | None]  # a checksum of None matches any content


def _migrate_version_1(header: Record) -> Record:
    """Version 1 has one `mask` or `prompts`, one `mask_frame`, and no fingerprint."""
    command = {"absent": [], "remove": []} | header["command"]
    mask, frame_name = command.pop("mask"), command.pop("mask_frame")
    options = command.pop("prompts", None) or [["--mask", mask]]
    command["objects"] = [[*option, frame_name] for option in options]
    command["mask_options"] = {}
    return {"command": command, "fingerprint": None, "frame_count": None, "superseded": []}


def _migrate_version_2(header: Record) -> Record:
    """Version 2 has no prompts file, frame selection, object names or frame records."""
    command = {"prompts": None, "frames": None, "per_object": False} | header["command"]
    return header | {"command": command, "names": {}}


def _migrate_version_3(header: Record) -> Record:
    """Version 3 has no hash of the video."""
    return header | {"video_sha256": None}


_FORMAT = StoredFormat(
    "segment manifest", (_migrate_version_1, _migrate_version_2, _migrate_version_3)
)


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The content of `segment.jsonl`.

    Attributes:
      command: the options, as `Job.describe_command` returns them.
      fingerprint: a hash of the command, the input files, the weights and the code, if known.
      frame_count: the number of frames, or None until the run has finished.
      superseded: the files of earlier attempts and runs, which this run overwrites or deletes.
      entries: the files of this run.
      names: the objects' names, by id.
      records: by the relative path of an id map, what `OutputWriter.write_masks` records of it.
      video_sha256: `FrameSelection.content_sha256` at the time of the run, if known.
    """

    command: Record
    fingerprint: str | None
    frame_count: int | None = None
    superseded: Sequence[Entry] = ()
    entries: Sequence[Entry] = ()
    names: Mapping[int, str] = dataclasses.field(default_factory=dict)
    records: Mapping[str, Record] = dataclasses.field(default_factory=dict)
    video_sha256: str | None = None

    def collect_checksums(self) -> dict[str, set[int | None]]:
        """Returns each listed file's valid checksums, by relative path."""
        # Version 1 lists the overlay twice: without a checksum, and with one once it is complete.
        checksums = {name: {checksum} for name, checksum in dict(self.entries).items()}
        for name, checksum in self.superseded:
            checksums.setdefault(name, set()).add(checksum)
        return checksums


def read_manifest(path: Path) -> Manifest | None:
    """Returns the manifest at `path`, migrated to the current version, or None if it is missing."""
    if not path.exists():
        return None
    try:
        # The text after the last newline is empty, or an entry that a kill or a full disk cut off.
        header_line, *entry_lines, _ = path.read_text("ascii").split("\n")
        header = _FORMAT.migrate_record(json.loads(header_line))
        rows = list(map(json.loads, entry_lines))
        return Manifest(
            command=dict(header["command"]),
            fingerprint=header["fingerprint"],
            frame_count=header["frame_count"],
            superseded=[(name, checksum) for name, checksum in header["superseded"]],
            entries=[(name, checksum) for name, checksum, *_ in rows],
            names={int(key): name for key, name in dict(header["names"]).items()},
            records={row[0]: dict(row[2]) for row in rows if len(row) > 2},
            video_sha256=header["video_sha256"],
        )
    except InputError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged: choose another --output") from None


def encode_manifest(manifest: Manifest) -> bytes:
    header = {k: v for k, v in vars(manifest).items() if k not in ("entries", "records")}
    header_line = f"{json.dumps(_FORMAT.add_version(header))}\n".encode()
    lines = (encode_entry(entry, manifest.records.get(entry[0])) for entry in manifest.entries)
    return header_line + b"".join(lines)


def encode_entry(entry: Entry, record: Record | None = None) -> bytes:
    return f"{json.dumps([*entry, record] if record else entry)}\n".encode()


def compute_file_checksum(path: Path) -> int:
    """Returns the CRC-32 of a file's content."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum

"""Reads and writes the JSON file of `segment --prompts`. docs/segment.md describes the format."""

import dataclasses
import json
import os
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from data_pipelines.errors import InputError, prefix_errors
from data_pipelines.prompts import Prompt
from data_pipelines.storage.atomic import write_file_atomically
from data_pipelines.storage.versioning import Record, StoredFormat

MAX_OBJECT_ID = 2**16 - 1  # the limit of a 16-bit PNG
_FORMAT = StoredFormat("prompts file")


@dataclasses.dataclass(frozen=True)
class ObjectPrompts:
    """One object of a prompts file. Frames are named as for `segment --mask-frame`.

    Attributes:
      name: the object's name in `tracks.csv` and in exports.
      prompts: (frame name, prompt) pairs. They may be empty if a mask specifies the object.
      absent: the first and last frame of each interval in which the object is not visible.
      remove: the frame from which the object is no longer tracked.
    """

    name: str | None = None
    prompts: Sequence[tuple[str, Prompt]] = ()
    absent: Sequence[tuple[str, str]] = ()
    remove: str | None = None


def read_prompts_file(path: str | os.PathLike[str]) -> dict[int, ObjectPrompts]:
    """Returns the objects of a prompts file, by id.

    Raises:
      InputError: if the file is malformed. The message names the entry and the cause.
    """
    if not Path(path).is_file():
        raise InputError(f"no such prompts file: {path}")
    with prefix_errors(os.fspath(path)):
        try:
            content = json.loads(Path(path).read_bytes(), object_pairs_hook=_reject_repeated_keys)
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is not valid JSON: {error}") from None
        return _parse_objects(content)


def write_prompts_file(path: str | os.PathLike[str], objects: Mapping[int, ObjectPrompts]) -> None:
    """Validates `objects`, by id, and writes them atomically for `read_prompts_file`."""
    records = []
    for object_id, entry in objects.items():
        prompts = [
            {"frame": frame_name} | {key: value for key, value in vars(prompt).items() if value}
            for frame_name, prompt in entry.prompts
        ]
        fields = vars(entry) | {"prompts": prompts}
        records.append({"id": int(object_id)} | {k: v for k, v in fields.items() if v or v == 0})
    text = json.dumps(_FORMAT.add_version({"objects": records}), ensure_ascii=False, indent=2)
    _parse_objects(json.loads(text))
    write_file_atomically(path, f"{text}\n".encode())


def validate_object_name(name: object) -> str:
    """Returns `name` if it is one line of text, which every export format can store."""
    if not isinstance(name, str) or not name.strip():
        raise InputError(f"a name must be non-empty text, not {name!r}")
    for character in name:
        if (
            unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")
            or character in "\ufffe\uffff"
        ):
            raise InputError(f"the name {name!r} contains the control character {character!r}")
    return name


def _parse_objects(content: Any) -> dict[int, ObjectPrompts]:
    if isinstance(content, dict):  # first, because a newer version may have other keys
        content = _FORMAT.migrate_record({"version": 1} | content)
    _check_keys(content, "objects", "version")
    objects: dict[int, ObjectPrompts] = {}
    for index, record in enumerate(_get_list(content, "objects")):
        with prefix_errors(f"objects[{index}]"):
            _check_keys(record, "id", "name", "prompts", "absent", "remove")
            id_text = str(record["id"]).removesuffix(".0")
            if not id_text.isdecimal() or not 0 < float(id_text) <= MAX_OBJECT_ID:
                raise InputError(
                    f"id must be an integer from 1 to {MAX_OBJECT_ID}, not {record['id']!r}"
                )
            if int(id_text) in objects:
                raise InputError(f"an earlier object has the id {id_text}")
        with prefix_errors(f"object {id_text}"):
            objects[int(id_text)] = _parse_object(record)
    return objects


def _parse_object(record: Record) -> ObjectPrompts:
    prompts, absent = [], []
    for index, entry in enumerate(_get_list(record, "prompts")):
        with prefix_errors(f"prompts[{index}]"):
            _check_keys(entry, "frame", "box", "points", "exclude", "restart")
            fields = {k: v for k, v in entry.items() if k != "frame" and v is not None}
            prompts.append((_parse_frame_name(entry["frame"]), Prompt(**fields)))
    for index, entry in enumerate(_get_list(record, "absent")):
        with prefix_errors(f"absent[{index}]"):
            if not isinstance(entry, list) or len(entry) != 2:
                raise InputError(f"an interval must be [first frame, last frame], not {entry!r}")
            absent.append((_parse_frame_name(entry[0]), _parse_frame_name(entry[1])))
    name, remove = record.get("name"), record.get("remove")
    with prefix_errors("remove"):
        remove = None if remove is None else _parse_frame_name(remove)
    name = None if name in (None, "") else validate_object_name(name)
    return ObjectPrompts(name, tuple(prompts), tuple(absent), remove)


def _parse_frame_name(value: Any) -> str:
    if type(value) not in (str, int, float):
        raise InputError(f"a frame must be a name or a number, not {json.dumps(value)}")
    return value if isinstance(value, str) else str(value).removesuffix(".0")


def _check_keys(record: Any, required_key: str, *optional_keys: str) -> None:
    if not isinstance(record, dict):
        raise InputError(f'expected {{"{required_key}": ...}}, not {json.dumps(record)[:60]}')
    keys = (required_key, *optional_keys)
    if unknown_keys := [key for key in record if key not in keys]:
        raise InputError(f"unknown key {unknown_keys[0]!r}; the keys are {', '.join(keys)}")
    if record.get(required_key) is None:
        raise InputError(f"the key {required_key!r} is missing")


def _get_list(record: Record, key: str) -> list[Any]:
    value = record.get(key)
    if not isinstance(value, list | None):
        raise InputError(f"{key} must be a list, not {json.dumps(value)[:60]}")
    return value or []


def _reject_repeated_keys(pairs: list[tuple[str, Any]]) -> Record:
    record: Record = {}
    for key, value in pairs:
        if key in record:
            raise InputError(f"the key {key!r} occurs twice in one entry")
        record[key] = value
    return record

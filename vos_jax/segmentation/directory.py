"""The output directory of `segment`. A result is deleted only after its replacement exists."""

import contextlib
import dataclasses
import shutil
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from data_pipelines.errors import InputError
from data_pipelines.images import list_images
from data_pipelines.storage.atomic import (
    add_path_to_errors,
    remove_partial_files,
    stage_atomic_write,
    write_file_atomically,
)
from data_pipelines.storage.ownership import lock_output_directory
from data_pipelines.storage.versioning import Record
from vos_jax.segmentation.manifest import (
    Entry,
    Manifest,
    compute_file_checksum,
    encode_entry,
    encode_manifest,
    read_manifest,
)
from vos_jax.settings import diff_settings

# Paths relative to the output directory.
MASKS = "masks"
SOFT_MASKS = "soft"
OBJECT_MASKS = "object_masks"
OVERLAPS = "overlaps"
OVERLAY = "overlay.mp4"
TRACKS = "tracks.csv"
STATES = ".segment-states"  # tracker states for later runs, which the manifest does not list
SCRATCH = ".segment-unfinished"  # the checkpoint and intermediate masks of an unfinished run
_STAGING = ".segment-replacement"  # a nested output directory, for a run that replaces results
_MANIFEST = "segment.jsonl"
_PER_OBJECT_DIRECTORIES = (SOFT_MASKS, OBJECT_MASKS, OVERLAPS)
_RESULT_FILES = (OVERLAY, TRACKS)
# The options that specify the objects. A run that differs only in these corrects the earlier one.
_OBJECT_OPTIONS = ("objects", "prompts", "mask_options", "absent", "remove")


class SegmentationDirectory:
    """The results of `segment`, with a manifest that tells them from a user's files.

    A run writes in place if there are no results yet, or if it continues an unfinished run with the
    same fingerprint. Any other run writes to a staging directory, which `commit_staged_run` moves
    into place. Methods that write require the directory's lock, and one calling thread at a time.

    Attributes:
      path: the directory.
      entry_count: the number of files that the current run has added to the manifest.
    """

    def __init__(self, path: Path):
        self.path = path
        self.entry_count = 0
        self._manifest_path = path / _MANIFEST
        self._manifest_size = 0  # in bytes

    def read_manifest(self) -> Manifest | None:
        """Returns the manifest, or None if no run has begun here."""
        return read_manifest(self._manifest_path)

    def is_output_path(self, path: Path) -> bool:
        """Returns whether `path` is this directory, or is or lies in one that `segment` writes."""
        names = (
            MASKS,
            *_PER_OBJECT_DIRECTORIES,
            *_RESULT_FILES,
            _MANIFEST,
            STATES,
            SCRATCH,
            _STAGING,
        )
        path = path.resolve()
        return path == self.path.resolve() or any(
            path.is_relative_to((self.path / name).resolve()) for name in names
        )

    def check_writable(self, command: Record, inputs: Iterable[Path], overwrite: bool) -> None:
        """Raises InputError if a run would lose a file or mix with one. Modifies nothing.

        Args:
          command: the run's options, as `Job.describe_command` returns them.
          inputs: the run's video, mask and prompts paths.
          overwrite: whether edited results, and those of another command, may be replaced.
        """
        self._check_paths(inputs)
        result_names = self._list_results()  # before the manifest, which a live run writes first
        manifest = self.read_manifest()
        checksums = manifest.collect_checksums() if manifest else {}
        for name in result_names:
            if name not in checksums:
                raise InputError(
                    f"{self.path / name} was not written by segment: choose another --output"
                )
        if overwrite or not manifest or not result_names:
            return
        advice = "choose another --output, or pass --overwrite"
        ignored = dict.fromkeys(_OBJECT_OPTIONS)
        if differences := diff_settings(manifest.command | ignored, command | ignored):
            raise InputError(
                f"{self.path} holds the results of another command, which differs in "
                f"{', '.join(differences)}: {advice}"
            )
        for name in result_names:
            if not self._has_checksum(name, checksums[name]):
                raise InputError(f"{self.path / name} was edited after it was written: {advice}")

    def is_finished(self, fingerprint: str) -> bool:
        """Returns whether a run with `fingerprint` has finished here, and its files are intact."""
        manifest = self.read_manifest()
        if not manifest or manifest.fingerprint != fingerprint or manifest.frame_count is None:
            return False
        return self.has_files(manifest.entries)

    def select_run_directory(self, fingerprint: str) -> Self:
        """Returns where a run with `fingerprint` writes: here, or in the staging directory."""
        manifest = self.read_manifest()
        if not manifest or not self._list_results():
            return self
        if manifest.fingerprint == fingerprint and manifest.frame_count is None:
            return self
        staged_manifest = self._read_staged_manifest()
        if not staged_manifest or staged_manifest.fingerprint != fingerprint:
            self._remove_subdirectory(_STAGING)
        return type(self)(self.path / _STAGING)

    def has_entries(self, fingerprint: str, entry_count: int) -> bool:
        """Returns whether the first `entry_count` files of a run with `fingerprint` are intact."""
        manifest = self.read_manifest()
        return (
            manifest is not None
            and manifest.fingerprint == fingerprint
            and len(manifest.entries) >= entry_count
            and self.has_files(manifest.entries[:entry_count])
        )

    def has_files(self, entries: Iterable[Entry]) -> bool:
        """Returns whether the file of each entry exists, with the entry's checksum."""
        return all(self._has_checksum(name, [checksum]) for name, checksum in entries)

    def begin_run(self, header: Manifest, entry_count: int | None = None) -> None:
        """Writes the manifest of an unfinished run. Existing results stay until they are replaced.

        Args:
          header: the run's command, fingerprint, object names and video hash.
          entry_count: for a resumed run, the number of entries at its checkpoint. None deletes any
            checkpoint.
        """
        if entry_count is None:
            self._remove_subdirectory(SCRATCH)
        previous = self.read_manifest() or header
        # The overlay is streamed, so it has no checksum until `add_overlay`.
        reserved = [(OVERLAY, None)] if header.command["overlay"] else []
        entries = previous.entries[: entry_count or 0]
        superseded = self._list_superseded(previous, entries) + reserved
        self._write_manifest(
            dataclasses.replace(
                header, superseded=superseded, entries=entries, records=previous.records
            )
        )

    def write_file(self, name: str, data: bytes, record: Record | None = None) -> None:
        """Lists a file in the manifest, then writes it atomically.

        Args:
          name: its relative path.
          data: its content.
          record: for an id map, JSON values that describe its frame.
        """
        self._append_entry((name, zlib.crc32(data)), record)
        write_file_atomically(self.path / name, data)

    @contextlib.contextmanager
    def stage_file(self, name: str) -> Iterator[Path]:
        """Like `write_file`, but yields a temporary path to stream the content to."""
        with stage_atomic_write(self.path / name) as partial_path:
            yield partial_path
            self._append_entry((name, compute_file_checksum(partial_path)))

    def add_overlay(self) -> None:
        """Lists the completed overlay in the manifest."""
        self._append_entry((OVERLAY, compute_file_checksum(self.path / OVERLAY)))

    def finish_run(self, frame_count: int) -> None:
        """Deletes superseded and temporary files, and marks the run as finished."""
        manifest = self.read_manifest()
        assert manifest is not None
        # Sorted, because a run that reuses frames writes its files in another order.
        entries = sorted(entry for entry in manifest.entries if not entry[0].startswith(SCRATCH))
        obsolete_names = dict(manifest.superseded).keys() - dict(entries).keys()
        for name in obsolete_names.intersection(self._list_results()):
            (self.path / name).unlink()
        for name in (*_RESULT_FILES, _MANIFEST):
            remove_partial_files(self.path, name)
        for directory in self._list_image_directories():
            remove_partial_files(directory, "*.png")
            if not directory.is_symlink() and not any(directory.iterdir()):
                directory.rmdir()
        self._write_manifest(
            dataclasses.replace(manifest, frame_count=frame_count, superseded=(), entries=entries)
        )
        self._remove_subdirectory(SCRATCH)
        self._remove_subdirectory(_STAGING)

    def commit_staged_run(self) -> None:
        """Replaces the results with those of the finished run in the staging directory."""
        staged, previous = self._read_staged_manifest(), self.read_manifest()
        assert staged is not None and staged.frame_count is not None
        self._remove_subdirectory(SCRATCH)
        superseded = self._list_superseded(previous, ()) if previous else []
        self._write_manifest(dataclasses.replace(staged, frame_count=None, superseded=superseded))
        for name in type(self)(self.path / _STAGING)._list_results():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.path / _STAGING / name, self.path / name)
        self.finish_run(staged.frame_count)

    def has_interrupted_commit(self) -> bool:
        """Returns whether `commit_staged_run` has begun, and must be called again."""
        staged, manifest = self._read_staged_manifest(), self.read_manifest()
        if not staged or not manifest or staged.frame_count is None:
            return False
        return manifest.frame_count is None and manifest.entries == staged.entries

    def remove_leftover_directories(self) -> None:
        """Removes what a kill in the last step of `finish_run` left. Acquires the lock to do so."""
        if self._list_leftover_directories():
            with lock_output_directory(self.path):
                for name in self._list_leftover_directories():
                    self._remove_subdirectory(name)

    def _list_leftover_directories(self) -> list[str]:
        """Returns a finished run's temporary directories, but not another run's staged results."""
        manifest = self.read_manifest()
        if not manifest or manifest.frame_count is None:
            return []
        is_committed = self._read_staged_manifest() in (None, manifest)
        names = [SCRATCH, _STAGING] if is_committed else [SCRATCH]
        return [name for name in names if (self.path / name).exists()]

    def _check_paths(self, inputs: Iterable[Path]) -> None:
        for directory in (self.path / name for name in ("", MASKS, *_PER_OBJECT_DIRECTORIES)):
            if directory.exists() and not directory.is_dir():
                raise InputError(f"{directory} is a file, not a directory: choose another --output")
        for input_path in inputs:
            if self.is_output_path(input_path):
                raise InputError(
                    f"the results would be mixed with the input {input_path}: "
                    "choose another --output"
                )

    def _list_image_directories(self) -> list[Path]:
        """Returns the existing directories of masks, children before their parent."""
        directories = [self.path / MASKS]
        for name in _PER_OBJECT_DIRECTORIES:
            directories += [*sorted((self.path / name).glob("[0-9]*")), self.path / name]
        return [directory for directory in directories if directory.is_dir()]

    def _list_results(self) -> list[str]:
        """Returns the relative paths of the files that look like results, whoever wrote them."""
        names = [name for name in _RESULT_FILES if (self.path / name).exists()]
        for directory in self._list_image_directories():
            prefix = directory.relative_to(self.path).as_posix()
            names += [f"{prefix}/{file.name}" for file in list_images(directory)]
        return names

    def _list_superseded(self, previous: Manifest, kept_entries: Sequence[Entry]) -> list[Entry]:
        """Returns the entries of `previous` for the existing results that are not kept."""
        checksums, kept_names = previous.collect_checksums(), dict(kept_entries)
        names = [name for name in self._list_results() if name not in kept_names]
        return [(name, checksum) for name in names for checksum in checksums.get(name, ())]

    def _has_checksum(self, name: str, checksums: Collection[int | None]) -> bool:
        path = self.path / name
        return path.is_file() and (None in checksums or compute_file_checksum(path) in checksums)

    def _read_staged_manifest(self) -> Manifest | None:
        try:
            return read_manifest(self.path / _STAGING / _MANIFEST)
        except InputError:  # a damaged staging directory is discarded
            return None

    def _write_manifest(self, manifest: Manifest) -> None:
        data = encode_manifest(manifest)
        write_file_atomically(self._manifest_path, data)
        self._manifest_size, self.entry_count = len(data), len(manifest.entries)

    def _append_entry(self, entry: Entry, record: Record | None = None) -> None:
        line = encode_entry(entry, record)
        with add_path_to_errors(self._manifest_path), self._manifest_path.open("r+b") as file:
            file.seek(self._manifest_size)  # overwrites any partial line that a full disk left
            file.write(line)
        self._manifest_size += len(line)
        self.entry_count += 1

    def _remove_subdirectory(self, name: str) -> None:
        if (self.path / name).exists():
            shutil.rmtree(self.path / name)

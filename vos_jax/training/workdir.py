"""A run's work directory, on a disk or in a bucket: its lock, its record and its uploads."""

import contextlib
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import fsspec.config
from etils import epath

from data_pipelines.errors import InputError
from data_pipelines.storage.atomic import write_file_atomically
from data_pipelines.storage.ownership import lock_output_directory
from data_pipelines.storage.versioning import Record
from vos_jax.runtime import distributed
from vos_jax.weights.workdir_format import BEST_WEIGHTS, METRICS, RECORD, WEIGHTS, read_record

_LOCK_FILE = ".lock"
_BUCKET_PREFIX = "gs://"


def resolve_workdir_path(workdir: str) -> epath.Path:
    """Returns `--workdir` as an absolute path or a `gs://` URL. Call it before accessing either."""
    if workdir.startswith(_BUCKET_PREFIX) and workdir.removeprefix(_BUCKET_PREFIX).strip("/"):
        return _open_bucket_path(workdir)
    if not workdir or "://" in workdir or workdir.startswith("gs:"):
        raise InputError(f"--workdir must be a directory or gs://BUCKET/PREFIX, not {workdir!r}")
    return epath.Path(Path(workdir).expanduser().resolve())


def _open_bucket_path(url: str) -> epath.Path:
    try:
        import gcsfs
    except ImportError:
        raise InputError("a gs:// work directory needs gcsfs: pip install gcsfs") from None
    # gcsfs would cache listings forever, and miss what TensorStore and other hosts write.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    path = epath.Path(url)
    try:
        (path / RECORD).exists()
    except gcsfs.retry.HttpError as error:  # missing credentials, for example
        raise InputError(f"cannot access {url}: {error}") from error
    return path


class Workdir:
    """A work directory, locked against other runs until `close`. Every host must open it.

    Attributes:
      path: the directory or URL. Checkpoints are written directly to it.
      local_directory: where all other files are written. On a disk it is `path`. Objects
        cannot be appended to, so for a bucket it is temporary, and `upload_files` copies it.
    """

    def __init__(self, workdir: str) -> None:
        self.path = resolve_workdir_path(workdir)
        self._is_remote = workdir.startswith(_BUCKET_PREFIX)
        self._uploaded_versions: dict[Path, tuple[int, int]] = {}  # (mtime, size) by file
        self._verify_bucket_lock: Callable[[], None] | None = None
        with contextlib.ExitStack() as stack:
            self.local_directory = Path(
                stack.enter_context(tempfile.TemporaryDirectory()) if self._is_remote else self.path
            )
            with distributed.synchronize_hosts("lock work directory"):
                if distributed.is_primary_host():
                    self._acquire_lock(stack)
                    if self._is_remote and (self.path / METRICS).exists():
                        metrics = (self.path / METRICS).read_bytes()
                        (self.local_directory / METRICS).write_bytes(metrics)
            with distributed.synchronize_hosts("find work directory"):
                if not (self.path / _LOCK_FILE).exists():
                    raise InputError(f"{self.path} must be on a file system that all hosts share")
            self._resources = stack.pop_all()

    def check_unused(self) -> None:
        """Raises InputError if starting a new run here would overwrite results."""
        has_record = read_record(self.path) is not None
        for name in (WEIGHTS, BEST_WEIGHTS, *(() if has_record else (METRICS,))):
            if (self.path / name).exists():
                raise InputError(
                    f"{self.path} holds {name} but no checkpoint to resume; use another --workdir"
                )

    def verify_lock(self) -> None:
        """Raises InputError if this run has lost its lock, which only a bucket's can be."""
        if self._verify_bucket_lock:
            self._verify_bucket_lock()

    def write_record(self, record: Record) -> None:
        """Writes and uploads the run's `record`."""
        write_file_atomically(self.local_directory / RECORD, json.dumps(record, indent=1).encode())
        self.upload_files()

    def upload_files(self) -> None:
        """Copies the changed files of `local_directory` to a bucket, each atomically."""
        if not self._is_remote:
            return
        self.verify_lock()
        for file in filter(Path.is_file, self.local_directory.rglob("*")):
            version = (file.stat().st_mtime_ns, file.stat().st_size)
            if self._uploaded_versions.get(file) != version:
                target = self.path / file.relative_to(self.local_directory).as_posix()
                target.write_bytes(file.read_bytes())
                self._uploaded_versions[file] = version

    def close(self) -> None:
        self._resources.close()

    def _acquire_lock(self, stack: contextlib.ExitStack) -> None:
        if self._is_remote:
            from vos_jax.training.bucket_lock import BucketLock  # imports gcsfs, an extra

            lock = stack.enter_context(contextlib.closing(BucketLock(str(self.path / _LOCK_FILE))))
            self._verify_bucket_lock = lock.verify_ownership
        else:
            stack.enter_context(lock_output_directory(self.local_directory, _LOCK_FILE))

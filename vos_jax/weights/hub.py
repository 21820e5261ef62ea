"""Downloads weights from the Hugging Face Hub, or finds them in a local mirror."""

import hashlib
import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from data_pipelines.errors import InputError
from vos_jax.weights.file_names import find_weights_file, select_weights_file

MIRROR_VARIABLE = "VOS_JAX_HUB_MIRROR"  # a directory of OWNER/REPOSITORY[@REVISION]/FILE
_ADDRESS_PATTERNS = (
    r"hf://(?P<repo_id>[^/]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?:/(?P<filename>.*))?",
    r"https://huggingface\.co/(?P<repo_id>[^/]+/[^/?#]+)"
    r"(?:/(?:blob|resolve|tree)/(?P<revision>[^/?#]+)(?:/(?P<filename>[^?#]*))?|/)?(?:[?#].*)?",
)


def download_weights(address: str) -> Path:
    """Returns the local copy of the file, or of the repository's weights file, at `address`.

    Raises:
      InputError: if the address is invalid, or the download fails. The message names the cause.
    """
    match = next(filter(None, (re.fullmatch(x, address) for x in _ADDRESS_PATTERNS)), None)
    if match is None:
        raise InputError(f"{address} is not of the form hf://OWNER/REPOSITORY[@REVISION][/FILE]")
    repo_id, revision, filename = (
        unquote(match[name] or "") for name in ("repo_id", "revision", "filename")
    )
    mirror_name = repo_id if revision in ("", "main") else f"{repo_id}@{quote(revision, safe='')}"
    try:
        mirror = os.environ.get(MIRROR_VARIABLE)
        if mirror and (path := Path(mirror, mirror_name, filename).expanduser()).exists():
            return path if filename else find_weights_file(path)
        return _download_file(repo_id, revision or None, filename)
    except Exception as error:  # the hub's errors and its HTTP client's have no common base class
        cause = _describe_error(error, f"{mirror_name}/{filename or 'FILE'}")
        raise InputError(f"could not download {address}: {cause}") from error


def _download_file(repo_id: str, revision: str | None, filename: str) -> Path:
    import huggingface_hub

    filename = filename or select_weights_file(_list_files(repo_id, revision))
    path = Path(huggingface_hub.hf_hub_download(repo_id, filename, revision=revision))
    # The hub's cache links to a file that is named after its SHA-256, but does not verify it.
    if path.is_symlink() and re.fullmatch("[0-9a-f]{64}", checksum := path.readlink().name):
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != checksum:
                raise InputError(
                    f"the cached copy is damaged: delete {path.resolve()} to download it again"
                )
    return path


def _list_files(repo_id: str, revision: str | None) -> list[str]:
    """Returns the repository's files or, if the Hub cannot be reached, those that are cached."""
    import huggingface_hub

    try:
        return huggingface_hub.HfApi().list_repo_files(repo_id, revision=revision)
    except Exception as request_error:
        try:
            snapshot = huggingface_hub.snapshot_download(
                repo_id, revision=revision, allow_patterns=[], local_files_only=True
            )
        except huggingface_hub.errors.LocalEntryNotFoundError as cache_error:
            if isinstance(request_error, huggingface_hub.errors.HfHubHTTPError):
                raise request_error from None
            raise cache_error from request_error
    directory = Path(str(snapshot))
    return [path.relative_to(directory).as_posix() for path in directory.rglob("*")]


def _describe_error(error: Exception, file_path: str) -> str:
    """Returns the cause of `error`, and its remedy. `file_path` is relative to a mirror."""
    from huggingface_hub import errors, is_offline_mode

    if isinstance(error, errors.LocalEntryNotFoundError):
        cause = (
            "HF_HUB_OFFLINE is set"
            if is_offline_mode()
            else f"the request failed ({_summarize_error(error.__cause__ or error)})"
        )
        return (
            f"it is not cached, and {cause}. To work offline, pass a local file, or set "
            f"{MIRROR_VARIABLE} to a directory that has {file_path}"
        )
    causes = {  # a subclass precedes its base class
        errors.GatedRepoError: "the repository is gated: request access on its page, and run "
        "`hf auth login`",
        errors.RepositoryNotFoundError: "there is no such repository, or it is private and needs "
        "`hf auth login`",
        errors.RevisionNotFoundError: "the repository has no such revision",
        errors.EntryNotFoundError: "the repository has no such file",
    }
    matches = (cause for error_type, cause in causes.items() if isinstance(error, error_type))
    return next(matches, _summarize_error(error))


def _summarize_error(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__

"""Downloads, against a local server that answers as the Hugging Face Hub does."""

import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants
import pytest

from vos_jax import InputError
from vos_jax.weights.sources import resolve_weights_path

COMMIT = "c" * 40
REPOSITORIES = {
    "lab/standard": ["README.md", "model.safetensors", "original.pt"],
    "lab/single": ["config.json", "runs/fine tuned.pt"],
    "lab/several": ["a.pt", "b.pt"],
}


class HubHandler(http.server.BaseHTTPRequestHandler):
    """A file's content is its name."""

    def do_GET(self):
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(resolve|tree|revision)/([^/]+)/?(.*))?"
        match = re.fullmatch(pattern, urlsplit(self.path).path)
        repo_id, action, revision, filename = (unquote(x or "") for x in match.groups())
        names, status, error_code = REPOSITORIES.get(repo_id), 404, None
        if names is None:
            status, error_code = 401, "GatedRepo" if repo_id == "lab/gated" else "RepoNotFound"
        elif revision not in ("", "main", "refs/pr/1", COMMIT):
            error_code = "RevisionNotFound"
        elif action == "resolve" and filename not in names:
            error_code = "EntryNotFound"
        entries = [{"type": "file", "path": x, "size": len(x), "oid": COMMIT} for x in names or ()]
        listing = entries if action == "tree" and not error_code else {"id": repo_id, "sha": COMMIT}
        body = (filename if action == "resolve" else json.dumps(listing)).encode()
        self.send_response(status if error_code else 200)
        if error_code:
            self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub_endpoint():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(autouse=True)
def use_local_hub(hub_endpoint, tmp_path, monkeypatch):
    constants = huggingface_hub.constants
    url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub_endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    monkeypatch.setattr(constants, "ENDPOINT", hub_endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("lab/standard", "model.safetensors"),
        ("lab/single", "runs/fine tuned.pt"),
        (f"hf://lab/standard@{COMMIT}", "model.safetensors"),
        ("hf://lab/several@refs%2Fpr%2F1/b.pt", "b.pt"),
        ("hf://lab/single/runs/fine tuned.pt", "runs/fine tuned.pt"),
        ("https://huggingface.co/lab/standard/", "model.safetensors"),
        ("https://huggingface.co/lab/standard/tree/main", "model.safetensors"),
        (
            "https://huggingface.co/lab/single/resolve/main/runs/fine%20tuned.pt?download=true",
            "runs/fine tuned.pt",
        ),
    ],
)
def test_address_is_downloaded_and_then_resolves_offline(source, expected, tmp_path, monkeypatch):
    assert resolve_weights_path(source).read_text() == expected
    assert len(list(tmp_path.glob("cache/*/blobs/*"))) == 1
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert resolve_weights_path(source).read_text() == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf://lab/gated/a.pt", "is gated"),
        ("lab/gated", "is gated"),
        ("runs/typo", "not a local path.*no such repository"),
        ("hf://lab/single@v9", "no such revision"),
        ("hf://lab/single@v9/a.pt", "no such revision"),
        ("hf://lab/single/a.pt", "no such file"),
        ("lab/several", "several weights files; append one of /a.pt, /b.pt"),
        ("hf://lab", "not of the form"),
    ],
)
def test_download_error_names_its_cause(source, message):
    with pytest.raises(InputError, match=message):
        resolve_weights_path(source)


@pytest.mark.parametrize(
    ("source", "name", "other_name"),
    [
        ("lab/standard", "standard", "standard@v2"),
        ("https://huggingface.co/lab/standard/tree/main", "standard", "standard@v2"),
        ("hf://lab/standard@v2/model.safetensors", "standard@v2", "standard"),
        ("hf://lab/standard@refs%2Fpr%2F1", "standard@refs%2Fpr%2F1", "standard@v2"),
    ],
)
def test_mirror_replaces_the_hub_offline(source, name, other_name, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("VOS_JAX_HUB_MIRROR", str(tmp_path / "mirror"))
    (directory := tmp_path / "mirror/lab" / other_name).mkdir(parents=True)
    (directory / "model.safetensors").write_text("another revision")
    with pytest.raises(InputError, match=f"HF_HUB_OFFLINE is set.*MIRROR.*lab/{name}/"):
        resolve_weights_path(source)
    (directory := tmp_path / "mirror/lab" / name).mkdir()
    (directory / "model.safetensors").write_text("mirrored")
    assert resolve_weights_path(source).read_text() == "mirrored"


def test_damaged_cached_file_is_rejected():
    resolve_weights_path("lab/standard").write_text("changed")
    with pytest.raises(InputError, match=r"damaged: delete .*blobs.* to download it again"):
        resolve_weights_path("lab/standard")

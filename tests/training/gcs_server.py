"""A stand-in for Google Cloud Storage on 127.0.0.1, with the calls of gcsfs and TensorStore."""

import http.server
import itertools
import json
import re
import threading
import urllib.parse

_ROUTE = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?(?:/(.*))?")
_TIMESTAMP = "2020-01-01T00:00:00.000Z"


class GcsServer(http.server.ThreadingHTTPServer):
    """Serves one bucket under any name. `objects` maps a name to (generation, content)."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.objects, self.uploads = {}, {}
        self.generations, self.lock = itertools.count(1), threading.Lock()

    def make_environment(self, empty_directory):
        """Returns the variables that keep every client on this server, without credentials."""
        return {
            # gcsfs: no search for credentials, no metadata probe, no gRPC query of the bucket type.
            "STORAGE_EMULATOR_HOST": self.url,
            "FSSPEC_GCS": json.dumps({"token": "anon", "endpoint_url": self.url}),
            "NO_GCE_CHECK": "true",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            # Orbax's query of the bucket type: google-auth fails on the file before any request.
            "GOOGLE_APPLICATION_CREDENTIALS": str(empty_directory / "missing.json"),
            # TensorStore takes this token before it looks for a file or a metadata server.
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "EPATH_USE_TF": "false",
            "no_proxy": "127.0.0.1",
        }

    def download_objects(self, prefix, directory):
        for name, (_, content) in self.objects.items():
            if name.startswith(prefix):
                path = directory / name.removeprefix(prefix)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)


class _RequestHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        self.bucket, has_objects, name = _ROUTE.fullmatch(url.path).groups()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            if not has_objects:
                response = 200, {"kind": "storage#bucket", "name": self.bucket}
            elif self.command == "POST":
                response = self.upload_object(body)
            elif name:
                response = self.access_object(urllib.parse.unquote(name))
            else:
                response = 200, self.list_objects()
        self.send_content(*response)

    do_GET = do_POST = do_DELETE = handle_request

    def send_content(self, status, content=None, headers=None):
        if status >= 400:
            content = {"error": {"code": status, "message": self.responses[status][0]}}
        data = json.dumps(content).encode() if isinstance(content, dict) else content or b""
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass

    def describe_object(self, name):
        generation, content = self.server.objects[name]
        return {
            **{"kind": "storage#object", "bucket": self.bucket, "name": name},
            **{"size": str(len(content)), "generation": str(generation)},
            **{"timeCreated": _TIMESTAMP, "updated": _TIMESTAMP},
        }

    def meets_precondition(self, name):
        generation = self.server.objects.get(name, (0,))[0]
        return int(self.query.get("ifGenerationMatch", generation)) == generation

    def list_objects(self):
        prefix, items, prefixes = self.query.get("prefix", ""), [], set()
        for name in sorted(name for name in self.server.objects if name.startswith(prefix)):
            directory, separator, _ = name.removeprefix(prefix).partition("/")
            if separator and self.query.get("delimiter"):
                prefixes.add(f"{prefix}{directory}/")
            else:
                items.append(self.describe_object(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}

    def access_object(self, name):
        if name not in self.server.objects:
            return (404,)
        generation, content = self.server.objects[name]
        if not self.meets_precondition(name):
            return (412,)
        if self.command == "DELETE":
            del self.server.objects[name]
            return (204,)
        if self.query.get("ifGenerationNotMatch") == str(generation):
            return (304,)
        if self.query.get("alt") != "media":
            return 200, self.describe_object(name)
        headers = {"x-goog-generation": generation}
        if not (byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, headers
        start, end = int(byte_range[1]), min(int(byte_range[2] or len(content)) + 1, len(content))
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
        return 206, content[start:end], headers

    def upload_object(self, body):
        if upload_id := self.query.get("upload_id"):  # the only chunk of a resumable upload
            name = self.server.uploads.pop(upload_id)
        elif self.query["uploadType"] == "resumable":
            upload_id = str(next(self.server.generations))
            self.server.uploads[upload_id] = self.query.get("name") or json.loads(body)["name"]
            return 200, b"", {"Location": f"{self.server.url}{self.path}&upload_id={upload_id}"}
        elif self.query["uploadType"] == "multipart":
            _, metadata, media, _ = body.split(body.partition(b"\n")[0])
            name = json.loads(metadata.partition(b"\n\n")[2])["name"]
            body = media.partition(b"\n\n")[2].removesuffix(b"\n")
        else:
            name = self.query["name"]
        if not self.meets_precondition(name):
            return (412,)
        self.server.objects[name] = (next(self.server.generations), body)
        return 200, self.describe_object(name)

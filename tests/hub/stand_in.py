"""A small hub on loopback, with the one repository owner/model."""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMITS = {"main": "1" * 40, "old": "2" * 40}
_PUSHED = "3" * 40
_RESOLVE = """
import sys, tokenloom
from tokenloom._serving.launch import resolve_config
try:
    print(resolve_config(dict(zip(["model_path", "revision"], sys.argv[1:]))).model_path)
except tokenloom.StartupError as error:
    print(error)
"""


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        hub.requests.append(self.path)
        path = unquote(urlsplit(self.path).path)
        is_listing = hub.lists_files and path.startswith("/api/models/")
        repository, _, rest = path.removeprefix("/api/models").partition(
            "/tree/" if is_listing else "/resolve/"
        )
        revision, _, name = rest.partition("/")
        commit = hub.commits.get(revision, revision)
        files = hub.files.get(commit, {})
        if is_listing:
            listed = [each for each in files if each.startswith(name)]
            entries = [
                {"type": "file", "path": each, "size": len(files[each]), "oid": "0"} for each in listed
            ]
            files = {name: json.dumps(entries).encode()} if entries else {}
        checks = {
            "RepoNotFound": repository == "/owner/model",
            "RevisionNotFound": commit in hub.files,
            "EntryNotFound": name in files,
        }
        error = next((code for code, passed in checks.items() if not passed), None)
        body = b"" if error else files[name]
        first, _, last = self.headers.get("Range", "").removeprefix("bytes=").partition("-")
        is_part = bool(first) and not error and (hub.resumes or first == "0")
        self.send_response(404 if error else 206 if is_part else 200)
        if not error:
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
        elif hub.explains_errors:
            self.send_header("X-Error-Code", error)
        if is_part:
            size, body = len(body), body[int(first) : int(last or len(body)) + 1]
            self.send_header("Content-Range", f"bytes {first}-{int(first) + len(body) - 1}/{size}")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            if not (error or is_part or is_listing):
                hub.downloads.append(name)
                hub.after_download()
            if name.endswith((".safetensors", ".gguf")) and not last:
                body = body[: max(hub.weight_bytes_allowed - hub.weight_bytes_sent, 0)]
                hub.weight_bytes_sent += len(body)
            with contextlib.suppress(ConnectionError):  # the reader of a header leaves early
                self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


class _Hub(ThreadingHTTPServer):
    def __init__(self, home, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.variables = {"HF_HOME": str(home), "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}
        self.commits = dict(COMMITS)
        self.files = dict.fromkeys(COMMITS.values(), files)
        self.requests, self.downloads = [], []
        self.explains_errors, self.lists_files = True, False
        self.resumes, self.weight_bytes_sent, self.weight_bytes_allowed = True, 0, sys.maxsize
        self.after_download = lambda: None

    def push(self, files):
        self.files[_PUSHED], self.commits["main"] = files, _PUSHED

    def resolve(self, *arguments, **variables):
        """The model's path, or the refusal. huggingface_hub reads its settings on import, hence a process."""
        command = [sys.executable, "-c", _RESOLVE, *arguments]
        return subprocess.check_output(command, env=self.environment() | variables, text=True).strip()

    def environment(self):
        return {
            name: value for name, value in os.environ.items() if not name.startswith("HF_")
        } | self.variables


@contextlib.contextmanager
def serve_hub(home, files):
    with _Hub(home, files) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()

"""URLs and paths. Every address here is a loopback server that the test starts."""

import contextlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from tokenloom._frontend.images.sources import Sources
from tokenloom._frontend.requests import limits
from tokenloom._frontend.requests.limits import BadImage
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        kind, _, rest = self.path[1:].partition("/")
        with contextlib.suppress(OSError):
            if kind == "drip":
                self.wfile.write(b"HTTP/1.0 200 OK\r\n" + (b"\r\n" if rest == "body" else b"Slow: "))
                while not self.server.stopped.wait(0.02):
                    self.wfile.write(b"x")
                return
            self.send_response({"to": 302, "loop": 307, "missing": 404}.get(kind, 200))
            self.send_header("Location", unquote(rest) if kind == "to" else self.path)
            if kind == "declared":
                self.send_header("Content-Length", 1 << 40)
            self.end_headers()
            self.wfile.write(bytes(5000) if kind == "large" else b"picture")

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def web_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.stopped = [], threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.stopped.set()
            server.shutdown()


@pytest.fixture
def named():
    with web_server() as server:
        yield server


@pytest.fixture
def unnamed():
    with web_server() as server:
        yield server
    assert not server.paths


def reader(**settings):
    return Sources(EngineConfig(model_path="", **settings)).read


def test_urls_and_paths_are_off_by_default(unnamed, tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"picture")
    with pytest.raises(BadImage, match="--allowed-media-domains"):
        reader()(f"http://{unnamed.host}/a.png")
    for source in (path, str(path), path.as_uri()):
        with pytest.raises(BadImage, match="local files are off"):
            reader()(source)


def test_a_named_host_is_read_through_its_redirects(named):
    read = reader(allowed_media_domains=(named.host,))
    assert read(f"http://{named.host}/my café.png?size=2#top") == b"picture"
    assert named.paths == ["/my%20caf%C3%A9.png?size=2"]
    assert read(f"http://{named.host}/to//to/http://{named.host}/a.png") == b"picture"


def test_no_url_leaves_the_named_hosts(named, unnamed, tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"picture")
    read = reader(allowed_media_domains=(named.host, "127.0.0.1"), allowed_local_media_path=str(tmp_path))
    for url, reason in (
        (f"http://{unnamed.host}/a.png", "does not name"),  # a bare host means its usual port
        (f"http://{named.host}@{unnamed.host}/a.png", "not plain http"),
        (f"http://{named.host}/to/http://{unnamed.host}/a.png", "does not name"),
        (f"http://{named.host}/to///{unnamed.host}/a.png", "does not name"),
        (f"http://{named.host}/to/{path.as_uri()}", "not plain http"),
        (f"ftp://{named.host}/a.png", "scheme 'ftp'"),
    ):
        with pytest.raises(BadImage, match=reason):
            read(url)


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("missing", "answered 404"),
        ("loop", "redirects more than"),
        ("large", "larger than the limit"),
        ("declared", "larger than the limit"),
        ("drip/header", "seconds to download"),
        ("drip/body", "seconds to download"),
    ],
)
def test_a_download_is_bounded(named, monkeypatch, path, reason):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 4096)
    if "drip" in path:
        monkeypatch.setattr(limits, "FETCH_SECONDS", 0.3)
    with pytest.raises(BadImage, match=reason):
        reader(allowed_media_domains=(named.host,))(f"http://{named.host}/{path}")


def test_no_path_leaves_the_named_folder(tmp_path, monkeypatch):
    folder, sibling = tmp_path / "media", tmp_path / "media-private"
    (folder / "deep").mkdir(parents=True)
    sibling.mkdir()
    (picture := folder / "deep" / "a b.png").write_bytes(b"picture")
    (secret := sibling / "secret.png").write_bytes(b"secret")
    (folder / "inner.png").symlink_to(picture)
    (folder / "outer.png").symlink_to(secret)
    (folder / "door").symlink_to(sibling)
    (tmp_path / "alias").symlink_to(folder)
    os.mkfifo(folder / "pipe.png")
    read = reader(allowed_local_media_path=str(tmp_path / "alias"))

    for source in (picture, str(picture), picture.as_uri(), "deep/a b.png", "deep/../inner.png"):
        assert read(source) == b"picture"
    outside = (str(secret), secret.as_uri(), "../media-private/secret.png", "outer.png", "door/secret.png")
    encoded = f"{folder.as_uri()}/%2e%2e/media-private/secret.png"
    for source in (*outside, encoded, "absent.png", "pipe.png", "deep", "", "a\0.png"):
        with pytest.raises(BadImage, match="not a readable file inside"):
            read(source)
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 3)
    with pytest.raises(BadImage, match="larger than the limit"):
        read(picture)


def test_bad_flags_stop_the_start(tmp_path):
    for entry in ("https://example.test", "*.example.test", "a.test,b.test", "a.test:port", ""):
        with pytest.raises(StartupError, match="HOST or HOST:PORT"):
            reader(allowed_media_domains=(entry,))
    for folder in ("", str(tmp_path / "absent")):
        with pytest.raises(StartupError, match="not a folder"):
            reader(allowed_local_media_path=folder)

"""Forms of HTTP that common clients send: an offer of HTTP/2, and compressed bodies."""

import asyncio
import gzip
import json
import random
import shutil
import socket
import subprocess
import zlib

import httpx
import pytest

from tests.api.helpers import refusal
from tokenloom._api.transport.request_body import body_pieces
from tokenloom._frontend.requests.limits import MAX_BODY_BYTES

BODY = json.dumps({"prompt": "Hello there"})
JAVA = """
import java.net.URI;
import java.net.http.*;

class Client {
    public static void main(String[] words) throws Exception {
        var body = HttpRequest.BodyPublishers.ofString(words[1]);
        var request = HttpRequest.newBuilder(URI.create(words[0])).POST(body).build();
        var client = HttpClient.newHttpClient();
        System.out.print(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
    }
}
"""


@pytest.fixture(scope="module")
def expected(http):
    return http.post("/tokenize", content=BODY).raise_for_status().text


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not on PATH")
@pytest.mark.parametrize("header", ["X-Plain: 1", "Transfer-Encoding: chunked", "Expect: 100-continue"])
def test_curl_offers_http2(server, expected, header):
    url = f"{server.url}/tokenize"
    command = ["curl", "-q", "-sS", "--noproxy", "*", "--http2", "-H", header, "-d", BODY, url, url]
    assert subprocess.check_output(command, text=True, timeout=120) == 2 * expected


@pytest.mark.skipif(not shutil.which("javac"), reason="no JDK is on PATH")
def test_javas_default_client_does_too(server, expected, tmp_path):
    (source := tmp_path / "Client.java").write_text(JAVA)
    command = ["java", "-XX:TieredStopAtLevel=1", source, f"{server.url}/tokenize", BODY]
    assert subprocess.check_output(command, text=True, timeout=120) == expected


@pytest.mark.parametrize("piece_bytes", [1, 7, 1000])
def test_offers_may_be_pipelined_and_cut_anywhere(server, expected, piece_bytes):
    head = f"POST /tokenize HTTP/1.1\r\nUpgrade: h2c\r\nContent-Length: {len(BODY)}\r\nConnection: Upgrade"
    data = f"{head}\r\n\r\n{BODY}{head}, close\r\n\r\n{BODY}".encode()
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port), timeout=120) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(data), piece_bytes):
            connection.sendall(data[start : start + piece_bytes])
        with connection.makefile() as replies:
            assert replies.read().count(expected) == 2


def post_encoded(http, encoding, content):
    return http.post("/tokenize", content=content, headers={"content-encoding": encoding})


def test_a_compressed_body_is_decoded(http, expected):
    data = BODY.encode()
    for encoding, content in [
        ("gzip", gzip.compress(data)),
        ("GZIP", gzip.compress(data[:5]) + gzip.compress(data[5:])),
        ("deflate", zlib.compress(data)),
        ("identity", data),
        ("utf-8", data),
    ]:
        assert post_encoded(http, encoding, content).text == expected


def test_a_bad_or_huge_compressed_body_is_refused_by_name(http):
    whole = gzip.compress(BODY.encode())
    assert "cut short" in refusal(post_encoded(http, "gzip", whole[:-4]))
    assert "not valid gzip" in refusal(post_encoded(http, "gzip", whole[:-8] + bytes(8)))
    assert "not valid gzip" in refusal(post_encoded(http, "gzip", b"plain words"))
    assert "'br'" in refusal(post_encoded(http, "br", whole), 415)
    assert "32 MiB" in refusal(post_encoded(http, "gzip", gzip.compress(b" " * (MAX_BODY_BYTES + 1), 1)), 413)


@pytest.mark.parametrize("seed", range(20))
def test_decompression_gives_the_same_bytes_however_they_arrive(seed):
    rng = random.Random(seed)
    parts = [rng.choice([bytes, rng.randbytes])(rng.choice([0, 9, 256 << 10, 700_000])) for _ in range(3)]
    data = b"".join(gzip.compress(part, 1) for part in parts)
    cuts = sorted(rng.choices(range(len(data)), k=5))
    pieces = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]

    async def receive():
        return {"type": "http.request", "body": pieces.pop(0), "more_body": bool(pieces)}

    async def read():
        return [piece async for piece in body_pieces(receive, {b"content-encoding": b"gzip"}, 1 << 22)]

    assert b"".join(asyncio.run(read())) == b"".join(parts)

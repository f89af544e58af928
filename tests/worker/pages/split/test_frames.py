import random

import pytest

from tokenloom._protocol.pairing import loopback_address
from tokenloom._worker.pages.split import frames
from tokenloom._worker.pages.split.frames import Cancel, End, FrameError, Greeting, Want

KEY, PAGE = b"key", bytes(range(64))
ITEMS = [Greeting(bytes(32), 2), Want(2**63 - 1, b"i", b"d", 1, 5), Cancel(7), End(refusal="No."), PAGE]


def parse(
    frame,
    key=KEY,
    number=3,
):
    header, body = frame[: frames.HEADER_BYTES], memoryview(frame)[frames.HEADER_BYTES :]
    return frames.parse(key, number, header, body, len(PAGE))


@pytest.mark.parametrize("item", ITEMS)
def test_a_frame_is_read_back_and_any_change_is_noticed(item):
    frame = frames.encode(KEY, 3, item)
    assert parse(frame) == item
    changed = [frame[:length] for length in range(len(frame))] + [frame + b"\0"]
    changed += [(int.from_bytes(frame) ^ 1 << bit).to_bytes(len(frame)) for bit in range(8 * len(frame))]
    for other in changed:
        with pytest.raises(FrameError):
            parse(other)
    for elsewhere in ({"key": b"other"}, {"number": 4}):
        with pytest.raises(FrameError, match="damaged"):
            parse(frame, **elsewhere)


def test_a_well_signed_frame_of_any_contents_gives_a_message_or_a_frame_error():
    rng, outcomes = random.Random(0), set()
    for _ in range(20_000):
        payload = bytearray(
            frames.encode(KEY, 3, rng.choice(ITEMS[:4]))[frames.HEADER_BYTES : -frames.TAG_BYTES]
        )
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(payload) + 1)
            payload[start : start + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        header = b"TLKV\1\0\1\0" + len(payload).to_bytes(4, "little")
        try:
            outcomes.add(type(parse(header + payload + frames._tag(KEY, 3, header, bytes(payload)))))
        except FrameError as error:
            outcomes.add(str(error))
    assert outcomes == {Greeting, Want, Cancel, End, "a message is not valid"}


@pytest.mark.parametrize(
    ("header", "page_bytes", "cause"),
    [
        (b"TLKV\1\0\1\0\xff\xff\xff\xff", 64, "size"),
        (b"TLKV\1\0\2\0\x41\0\0\0", 64, "size"),
        (b"TLKV\1\0\2\0\x40\0\0\0", None, "size"),
        (b"TLKV\2\0\1\0\0\0\0\0", 64, "version 2"),
        (b"HTTP/1.1 400", 64, "protocol"),
    ],
)
def test_a_header_is_judged_before_its_body_is_read(header, page_bytes, cause):
    with pytest.raises(FrameError, match=cause):
        frames.body_length(header, page_bytes)


def test_each_secret_nonce_and_direction_has_its_own_key():
    one, two = Greeting(bytes(32)), Greeting(b"\1" * 32)
    sessions = [(None, one, one), ("secret", one, one), ("secret", one, two), ("secret", two, one)]
    assert len({key for session in sessions for key in frames.session_keys(*session)}) == 8


def test_only_literal_loopback_counts():
    hosts = [
        "localhost",
        "127.0.0.2",
        "[::1]",
        "0.0.0.0",
        "localhost.example",
        "127.0.0.1.example",
        "127.1",
        "",
    ]
    assert list(map(loopback_address, hosts)) == ["127.0.0.1", "127.0.0.2", "::1", *[None] * 5]

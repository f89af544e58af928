"""Names for pages that hold outside this worker. The disk tier's format depends on them."""

from collections.abc import Iterable


def root_digest(salt: str | None) -> bytes:
    text = b"" if salt is None else b"+" + salt.encode(errors="surrogatepass")
    return _hash(text, 32, b"salt")


def next_digest(before: bytes, keys: Iterable[int]) -> bytes:
    """Stands for `keys` and everything before them."""
    return _hash(before + ",".join(map(str, keys)).encode(), 32, b"page")


def state_digest(page: bytes) -> bytes:
    """Stands for the state after the page of that digest."""
    return _hash(page, 32, b"state")


def embedding_key(row: memoryview) -> int:
    """Negative, so that it is no token's id."""
    return ~int.from_bytes(_hash(row, 16))


def _hash(data: bytes | memoryview, size: int, purpose: bytes = b"") -> bytes:
    from hashlib import blake2b  # loads OpenSSL, which most workers never need

    return blake2b(data, digest_size=size, person=purpose).digest()

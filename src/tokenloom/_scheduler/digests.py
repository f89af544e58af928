"""Names for pages that hold outside this worker. The disk tier's format depends on them."""

from collections.abc import Iterable
from hashlib import blake2b


def root_digest(salt: str | None) -> bytes:
    text = b"" if salt is None else b"+" + salt.encode(errors="surrogatepass")
    return blake2b(text, digest_size=32, person=b"salt").digest()


def next_digest(before: bytes, keys: Iterable[int]) -> bytes:
    """Stands for `keys` and everything before them."""
    return blake2b(before + ",".join(map(str, keys)).encode(), digest_size=32, person=b"page").digest()

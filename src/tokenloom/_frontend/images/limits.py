"""What the images of one call may cost. Each is checked before the work that it bounds."""

MAX_IMAGES = 64
MAX_FILE_BYTES = 24 << 20  # as base64, this fills a request's body
MAX_PIXELS = 80_000_000
MAX_CALL_PIXELS = 4 * MAX_PIXELS
MAX_EDGE = 32768  # a resize's table of weights grows with the edge, however few the pixels

FETCH_SECONDS = 10.0
MAX_REDIRECTS = 4

# Over all requests that wait or run. Each prompt with images also takes a file descriptor.
MAX_HELD_BYTES = 2 << 30
MAX_HELD_PROMPTS = 384


class BadImage(Exception):
    """The message completes a sentence that starts with the image's name."""


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise BadImage(f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")

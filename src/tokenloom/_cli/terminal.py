"""Makes a model's or a server's text safe to print."""

_VISIBLE = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """Control characters are spelled out, so the text cannot move the cursor or command the terminal."""
    return text.replace("\r\n", "\n").translate(_VISIBLE)

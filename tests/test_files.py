import pytest

from tokenloom._files import read_lines, read_text
from tokenloom._protocol.errors import StartupError

SAVED = [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]


@pytest.mark.parametrize(("mark", "encoding"), SAVED)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("lines", [[], ["a"], ["é😀\u2028", "", "ż" * 9000]])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, mark, encoding, end, lines):
    (tmp_path / "in").write_bytes((mark + "".join(line + end for line in lines)).encode(encoding))
    assert read_text(tmp_path / "in") == "".join(f"{line}\n" for line in lines)
    assert list(read_lines(tmp_path / "in", 9000)) == lines


@pytest.mark.parametrize(
    ("saved", "bad"),
    [(b"a\nb\xe9\nc", "b\udce9"), ("\ufeffa\nb\ud83d\nc".encode("utf-16-be", "surrogatepass"), "b\ud83d")],
)
def test_bad_bytes_spoil_only_their_line(tmp_path, saved, bad):
    (tmp_path / "in").write_bytes(saved)
    assert list(read_lines(tmp_path / "in", 10)) == ["a", bad, "c"]
    with pytest.raises(StartupError, match="neither UTF-8 nor UTF-16"):
        read_text(tmp_path / "in")

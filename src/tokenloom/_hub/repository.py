"""One repository on the hub, and its place in huggingface_hub's cache.

Files are fetched one by one, by name, because some mirrors cannot list a repository. They all come from one
commit, that of the first file or of the cached folder, whatever is pushed meanwhile.
"""

import contextlib
import errno
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn
from urllib.parse import quote, urlsplit

from tokenloom._protocol.errors import StartupError

if TYPE_CHECKING:
    from http.client import HTTPResponse

    from huggingface_hub import HfFileMetadata

PARTIAL = ".partial"  # ends the name of a download that can be resumed


class Repository:
    def __init__(
        self,
        hub_id: str,
        revision: str | None,
        what: str,
        cache: Path | None = None,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> None:
        """With `on_progress`, which is told the bytes so far and in all, weights are fetched resumably."""
        self._cache = cache or cache_root()
        self._on_progress = on_progress
        self._id = hub_id
        self._revision = revision
        self._root = self._cache / f"models--{hub_id.replace('/', '--')}"
        self._commit: str | None = None
        self._title = f"the {what} {hub_id!r}" + (f" at revision {revision!r}" if revision else "")

    def cached_folder(self, label: str | None = None) -> Path | None:
        """With a `label`, the folder that `note_commit` noted for it, if there is one."""
        commit = self._revision or "main"
        references = [*([self._note(label)] if label else []), self._root / "refs" / commit]
        if reference := next(filter(os.path.isfile, references), None):
            commit = reference.read_text().strip()
        folder = self._root / "snapshots" / commit
        return folder if commit.isalnum() and os.path.isdir(folder) else None

    def pin(self, folder: Path) -> None:
        """Later files come from this cached folder's commit."""
        self._commit = folder.name

    def note_commit(self, label: str) -> None:
        """Each GGUF file keeps its own commit, so that fetching a second does not hide the first."""
        branch = self._root / "refs" / (self._revision or "main")
        if self._commit and self._commit != self._revision:
            for reference in (self._note(label), *([] if branch.exists() else [branch])):
                with contextlib.suppress(OSError):
                    reference.parent.mkdir(parents=True, exist_ok=True)
                    reference.write_text(self._commit)

    def _note(self, label: str) -> Path:
        return self._root / ".tokenloom_refs" / quote(f"{self._revision or 'main'}:{label.upper()}", safe="")

    def list_files(self, subfolder: str | None = None) -> list[str]:
        """Empty if the hub cannot list them. Fetching a file then tells what else may be wrong."""
        from huggingface_hub import list_repo_tree

        try:
            entries = list_repo_tree(self._id, subfolder, recursive=True, revision=self._wanted)
            return [entry.path for entry in entries if hasattr(entry, "size")]
        except Exception:  # mirrors refuse in every way, and the HTTP library has errors of its own
            return []

    @property
    def _wanted(self) -> str | None:
        return self._commit or self._revision

    def settle(self, folder: Path, filenames: Iterable[str]) -> None:
        """Downloads those of the files that exist, and notes the others so that no later start asks."""
        for filename in filenames:
            if not is_settled(folder, filename) and self.fetch(filename) is None:
                note = _absences(folder) / filename
                with contextlib.suppress(OSError):  # the cache may be read-only
                    note.parent.mkdir(parents=True, exist_ok=True)
                    note.touch()

    def announce(self, filename: str, number: int, count: int) -> None:
        """The library draws its own bar only on a terminal."""
        print(f"Downloading {filename} ({number} of {count})", file=sys.stderr, flush=True)

    def fetch_required(self, filename: str, hint: str = "") -> Path:
        return self.fetch(filename) or self._lacks(filename, hint)

    def fetch(self, filename: str) -> Path | None:
        """Downloads a file, showing progress. None if the repository has no such file."""
        from huggingface_hub import hf_hub_download

        with self._asking_for(filename):
            if is_weights(filename):
                self._fetch_resumably(filename)
            path = Path(hf_hub_download(self._id, filename, revision=self._wanted, cache_dir=self._cache))
            self.pin(path.parents[filename.count("/")])
            return path
        return None

    def has(self, filename: str) -> bool:
        return self._locate(filename) is not None

    @contextlib.contextmanager
    def open_start(self, filename: str, length: int) -> Iterator[tuple[Callable[[int], bytes], int]]:
        """Streams up to `length` bytes of a file, and keeps none. Gives their reader, and the file's size."""
        found = self._locate(filename) or self._lacks(filename)
        with self._asking_for(filename), _open(found.location, f"0-{length - 1}") as answer:
            yield answer.read, found.size or 0

    def _fetch_resumably(self, filename: str) -> None:
        """Puts the file where the library looks before it downloads. Its own download is quicker."""
        from tokenloom._hub.download import download

        if not (self._on_progress or any(self._root.glob(f"blobs/*{PARTIAL}"))):
            return
        found = self._locate(filename)
        if not (found and found.size and found.etag and re.fullmatch(r"[\w-]+", found.etag)):
            return
        location, size, show = found.location, found.size, self._on_progress or (lambda done, total: None)
        if not (blob := self._root / "blobs" / found.etag).exists():
            download(
                lambda start: _open(location, f"{start}-" if start else None),
                blob,
                size,
                lambda done: show(done, size),
            )

    def _locate(self, filename: str) -> "HfFileMetadata | None":
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        with self._asking_for(filename):
            found = get_hf_file_metadata(hf_hub_url(self._id, filename, revision=self._wanted))
            self._commit = self._commit or found.commit_hash
            return found
        return None

    def _lacks(self, filename: str, hint: str = "") -> NoReturn:
        raise StartupError(
            f"Cannot load {self._title}: it is not a folder, and the hub has no {filename} for it.{hint}"
        )

    @contextlib.contextmanager
    def _asking_for(self, filename: str) -> Iterator[None]:
        """Words what goes wrong, and passes over the hub's answer that there is no such file."""
        from huggingface_hub import errors

        try:
            yield
        except StartupError:
            raise
        except errors.GatedRepoError:
            reason = "it is gated, so accept its terms on the hub and set HF_TOKEN"
        except errors.RevisionNotFoundError:
            reason = "the hub has no such revision"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            reason = "it is not a folder, and the hub has no such repository (a private one needs HF_TOKEN)"
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            uncached = isinstance(error, errors.LocalEntryNotFoundError)
            # A mirror's plain 404 or 403 arrives as the cause of a "not cached" error.
            answer = error.__cause__ if uncached else error
            status = answer.response.status_code if isinstance(answer, errors.HfHubHTTPError) else None
            if status == 404 or (status is None and not uncached):
                return
            hub = "cannot be reached" if status is None else f"answered with status {status}"
            reason = f"it is not a folder, its {filename} is not cached, and the hub {hub}"
        except Exception as error:  # the HTTP library's own errors, or a full disk
            reason = f"downloading its {filename} failed ({' '.join(str(error).split())})"
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                reason = (
                    f"the disk of {self._cache} is too full for its {filename} ({error.strerror}); make "
                    "room, as with tokenloom remove, or set HF_HOME to another disk, and try again"
                )
        else:
            return
        raise StartupError(f"Cannot load {self._title}: {reason}.")


OpenRepository = Callable[[str, str | None, str], Repository]


def _open(location: str, byte_range: str | None) -> "HTTPResponse":
    from urllib.request import Request, urlopen

    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    request = Request(location, headers={"Range": f"bytes={byte_range}"} if byte_range else {})
    is_hub = urlsplit(location).netloc == urlsplit(constants.ENDPOINT).netloc
    for name, value in build_hf_headers(token=None if is_hub else False).items():
        request.add_unredirected_header(name, value)  # the token is for the hub alone
    answer: HTTPResponse = urlopen(request, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    return answer


def is_weights(filename: str) -> bool:
    return filename.endswith((".safetensors", ".gguf"))


def is_settled(folder: Path, filename: str) -> bool:
    """Whether the cache holds the file, or the hub's word that there is none."""
    places = (folder, folder.parents[1] / ".no_exist" / folder.name, _absences(folder))
    return any((place / filename).exists() for place in places)


def _absences(folder: Path) -> Path:
    """Our own note of missing files: huggingface_hub keeps none of a mirror's plain 404."""
    return folder.parents[1] / ".tokenloom_no_exist" / folder.name


def cache_root() -> Path:
    """Where huggingface_hub keeps its files, found without the time that importing it takes."""
    environment = os.environ
    home = environment.get("HF_HOME") or f"{environment.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    root = environment.get("HF_HUB_CACHE") or environment.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(root))).absolute()

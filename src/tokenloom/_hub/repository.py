"""One repository on the hub, and its place in huggingface_hub's cache.

Files are fetched one by one, by name, because some mirrors cannot list a repository. They all come from one
commit, that of the first file or of the cached folder, whatever is pushed meanwhile.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from tokenloom._protocol.errors import StartupError


class Repository:
    def __init__(self, hub_id: str, revision: str | None, what: str) -> None:
        self._id = hub_id
        self._revision = revision
        self._commit: str | None = None
        self._title = f"the {what} {hub_id!r}" + (f" at revision {revision!r}" if revision else "")

    def cached_folder(self) -> Path | None:
        root = _cache_root() / f"models--{self._id.replace('/', '--')}"
        commit = self._revision or "main"
        if os.path.isfile(reference := root / "refs" / commit):
            commit = reference.read_text().strip()
        folder = root / "snapshots" / commit
        return folder if commit.isalnum() and os.path.isdir(folder) else None

    def pin(self, folder: Path) -> None:
        """Later files come from this cached folder's commit."""
        self._commit = folder.name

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

    def fetch_required(self, filename: str) -> Path:
        path = self.fetch(filename)
        if path is None:
            raise StartupError(
                f"Cannot load {self._title}: it is not a folder, and the hub has no {filename} for it."
            )
        return path

    def fetch(self, filename: str) -> Path | None:
        """Downloads a file, showing progress. None if the repository has no such file."""
        from huggingface_hub import errors, hf_hub_download

        try:
            path = hf_hub_download(self._id, filename, revision=self._wanted, cache_dir=_cache_root())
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
                return None
            hub = "cannot be reached" if status is None else f"answered with status {status}"
            reason = f"it is not a folder, its {filename} is not cached, and the hub {hub}"
        except Exception as error:  # the HTTP library's own errors, or a full disk
            reason = f"downloading its {filename} failed ({' '.join(str(error).split())})"
        else:
            self.pin(Path(path).parents[filename.count("/")])
            return Path(path)
        raise StartupError(f"Cannot load {self._title}: {reason}.")


def is_settled(folder: Path, filename: str) -> bool:
    """Whether the cache holds the file, or the hub's word that there is none."""
    places = (folder, folder.parents[1] / ".no_exist" / folder.name, _absences(folder))
    return any((place / filename).exists() for place in places)


def _absences(folder: Path) -> Path:
    """Our own note of missing files: huggingface_hub keeps none of a mirror's plain 404."""
    return folder.parents[1] / ".tokenloom_no_exist" / folder.name


def _cache_root() -> Path:
    """Where huggingface_hub keeps its files, found without the time that importing it takes."""
    environment = os.environ
    home = environment.get("HF_HOME") or f"{environment.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    root = environment.get("HF_HUB_CACHE") or environment.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(root))).absolute()

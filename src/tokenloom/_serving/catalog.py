"""The settings of every model that a server offers, and each one's part of the memory budget."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from tokenloom._hub import resolve_adapter
from tokenloom._hub.store import models_in, stamp_of
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.footprint import SERVER_BYTES, Footprint, SurveyAnswer, SurveyQuery
from tokenloom._protocol.settings import DEFAULT_REQUEST_MEMORY_GB, FLAGS
from tokenloom._serving.launch import checked_config, with_local_files
from tokenloom._serving.memory_plan import pool_alone, pools_together, survey
from tokenloom._serving.models import ANY_NAME

_SHARE_OF_FREE_MEMORY = 0.9
_SHARE_FOR_REQUESTS, _LEAST_FOR_REQUESTS = 1 / 8, 128_000_000
_NEED_A_SERVER_EACH = ("device", "ray_address", "disaggregation_mode")


class Listing(NamedTuple):
    """All that is known of a model before it loads."""

    query: SurveyQuery
    config: EngineConfig  # to load it with
    footprint: Footprint | None = None
    problem: str | None = None  # why it cannot load
    stamp: object = None  # of its files, when they were read; None if they were never found

    @property
    def name(self) -> str:
        return self.config.served_model_name or self.config.model_path

    @property
    def memory_bytes(self) -> int:
        tokens = self.config.max_total_tokens
        return self.footprint.bytes_for(tokens) if self.footprint and tokens and not self.problem else 0


class Catalog:
    """Every method blocks. Only construction downloads."""

    def __init__(
        self,
        named: Sequence[Mapping[str, Any]],
        shared: Mapping[str, Any],
        folder: str | None,
        max_memory: float | None,
    ) -> None:
        """`named` has each model's own settings, which go over the `shared` ones. `max_memory` is in GB."""
        self.folder = None if folder is None else Path(folder).expanduser().absolute()
        if self.folder is not None and not self.folder.is_dir():
            raise StartupError(f"--models-dir names {folder!r}, which is not a folder.")
        self.shared = _checked({**shared, "model_path": ""})
        self._shared_names = [name for name in shared if name in FLAGS]
        configs = [_checked({**shared, **own}) for own in named]
        _refuse_equal_names(configs)
        located = [self._locate(config, own) for config, own in zip(configs, named, strict=True)]
        self.named_count = len(located)
        self._named = [(listing.name, Path(listing.config.model_path).resolve()) for listing in located]

        listings = [*located, *self.scan()]
        free, self.listings = self._survey(listings)
        whole = min(max_memory * 1e9 - SERVER_BYTES, free) if max_memory else free * _SHARE_OF_FREE_MEMORY
        for_requests = max(whole * _SHARE_FOR_REQUESTS, _LEAST_FOR_REQUESTS) / 1e9
        self.request_memory = self.shared.request_memory or min(DEFAULT_REQUEST_MEMORY_GB, for_requests)
        self.budget = max(int(whole - self.request_memory * 1e9), 0)

        sized = [(each.config, each.footprint) for each in self.listings if each.footprint]
        pools = iter(pools_together(sized, self.budget) or ())
        self.listings = [
            self._with_pool(each, next(pools, None)) if each.footprint else each for each in self.listings
        ]

    def scan(self) -> list[Listing]:
        """The folder's models as it is now, unread, but for those that were named."""
        listings = []
        for name, path in models_in(self.folder) if self.folder else ():
            if not any(name == own or path.resolve() == place for own, place in self._named):
                config = replace(
                    self.shared, model_path=str(path), tokenizer_path=str(path), served_model_name=name
                )
                listings.append(Listing(SurveyQuery(config, self._shared_names), config, stamp=()))
        return listings

    def read(self, listings: list[Listing]) -> list[Listing]:
        """Reads the headers of those whose files are new or have changed, or that could not be read."""
        stale = [each for each in listings if each.problem or each.stamp != _stamp(each)]
        try:
            fresh = self._survey(stale)[1] if stale else []
        except StartupError as error:
            fresh = [each._replace(footprint=None, problem=str(error)) for each in stale]
        by_name = {each.name: self._with_pool(each) if each.footprint else each for each in fresh}
        return [by_name.get(each.name, each) for each in listings]

    def _locate(self, config: EngineConfig, own: Mapping[str, Any]) -> Listing:
        shared = [name for name in self._shared_names if name not in own]
        try:
            config = with_local_files(config)
            for entry in config.lora_paths:
                resolve_adapter(entry.partition("=")[2] or entry)
        except StartupError as error:
            return Listing(SurveyQuery(config, shared), config, problem=str(error))
        return Listing(SurveyQuery(config, shared), config, stamp=())

    def _survey(self, listings: list[Listing]) -> tuple[int, list[Listing]]:
        found = [each._replace(stamp=_stamp(each)) for each in listings if each.stamp is not None]
        free, answers = survey([each.query for each in found])
        read = {each.name: _with_answer(each, answer) for each, answer in zip(found, answers, strict=True)}
        return free, [read.get(each.name, each) for each in listings]

    def _with_pool(self, listing: Listing, tokens: int | None = None) -> Listing:
        assert listing.footprint is not None
        if tokens := tokens or pool_alone((listing.config, listing.footprint), self.budget):
            return listing._replace(config=replace(listing.config, max_total_tokens=tokens))
        needed = listing.footprint.bytes_for(listing.config.max_total_tokens or 1)
        return listing._replace(
            problem=f"Not enough memory: it needs {needed / 1e9:,.2f} GB, and the server has "
            f"{self.budget / 1e9:,.2f} GB for models."
        )


def _stamp(listing: Listing) -> object:
    return stamp_of(Path(listing.config.model_path))


def _with_answer(listing: Listing, answer: SurveyAnswer) -> Listing:
    return listing._replace(config=answer.config, footprint=answer.footprint, problem=answer.problem)


def _checked(settings: Mapping[str, Any]) -> EngineConfig:
    config = checked_config(settings)
    for name in _NEED_A_SERVER_EACH:
        if (value := getattr(config, name)) != FLAGS[name].default:
            raise StartupError(
                f"--{name.replace('_', '-')} {value} needs a server with one model, and neither --keep-alive "
                "nor --max-memory."
            )
    return config


def _refuse_equal_names(configs: list[EngineConfig]) -> None:
    seen = set()
    for config in configs:
        for name in {config.served_model_name or config.model_path, *config.model_aliases} - {ANY_NAME}:
            if name in seen:
                raise StartupError(f"Two models have the name {name!r}.")
            seen.add(name)

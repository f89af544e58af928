"""Checks the settings of split serving and the second tier. Every worker imports this, so it is light."""

from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.pairing import loopback_address
from tokenloom._protocol.settings import DEFAULT_DISAGGREGATION_SECONDS

_TIER_OPTIONS = ("hicache_size", "hicache_ratio", "hicache_storage_dir", "hicache_storage_size")


def moves_pages(config: EngineConfig) -> bool:
    """Raises `StartupError` for what can be refused before the model is loaded."""
    _check_split(config)
    _check_tier(config)
    return config.disaggregation_mode != "null" or config.enable_hierarchical_cache


def peer_timeout(config: EngineConfig) -> float:
    return config.disaggregation_timeout or min(DEFAULT_DISAGGREGATION_SECONDS, config.watchdog_timeout / 2)


def _check_split(config: EngineConfig) -> None:
    mode, host = config.disaggregation_mode, config.disaggregation_bootstrap_host
    if mode == "null":
        for name in ("disaggregation_timeout", "disaggregation_bootstrap_host"):
            if getattr(config, name) is not None:
                raise StartupError(f"{name} needs a disaggregation_mode.")
    if peer_timeout(config) >= config.watchdog_timeout:
        raise StartupError(
            "disaggregation_timeout must be below watchdog_timeout, since a wait has no steps."
        )
    if mode != "prefill":
        return
    if host is not None and loopback_address(host) is None and config.cluster_secret is None:
        raise StartupError(f"A prefill worker needs cluster_secret to listen on {host!r}, off loopback.")
    port = config.disaggregation_bootstrap_port
    if config.dp_size > 1 and not 0 < port <= 65536 - config.dp_size:
        raise StartupError(
            f"disaggregation_bootstrap_port must be the first of {config.dp_size} ports, one per replica."
        )


def _check_tier(config: EngineConfig) -> None:
    if not config.enable_hierarchical_cache:
        for name in _TIER_OPTIONS:
            if getattr(config, name) is not None:
                raise StartupError(f"{name} needs enable_hierarchical_cache.")
    elif config.disable_radix_cache:
        raise StartupError("enable_hierarchical_cache excludes disable_radix_cache.")
    elif config.hicache_storage_dir is None:
        if config.hicache_storage_size is not None:
            raise StartupError("hicache_storage_size needs hicache_storage_dir.")
        if config.hicache_ratio == 0 and not config.hicache_size:
            raise StartupError("With hicache_ratio 0 there is no tier, unless hicache_storage_dir is set.")
    elif not config.hicache_storage_dir:
        raise StartupError("hicache_storage_dir is empty.")

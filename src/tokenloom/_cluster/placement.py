"""Decides which replicas there are and where they run. It imports little, since it precedes their loading."""

import msgspec
from msgspec.structs import replace

from tokenloom._cluster.process import WorkerProcess
from tokenloom._cluster.worker import Host
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.placement import Placement


class LocalHost:
    def __init__(self, first: WorkerProcess) -> None:
        self._first = first
        self._unused: WorkerProcess | None = first

    def start(self, config: EngineConfig, placement: Placement) -> WorkerProcess:
        process, self._unused = self._unused or WorkerProcess(like=self._first), None
        process.configure(msgspec.json.encode(config), msgspec.json.encode(placement))
        return process

    def close(self) -> None:
        pass


def plan_replicas(config: EngineConfig) -> list[tuple[EngineConfig, Placement]]:
    """Plans the replicas as if all were on one machine. Requests go to the first `dp_size` of them."""
    configs = [config] * config.dp_size
    if config.disaggregation_mode == "both":
        if config.ray_address is not None:
            raise StartupError("--disaggregation-mode both does not work with --ray-address.")
        if config.disaggregation_bootstrap_host is not None:
            raise StartupError("--disaggregation-mode both stays on loopback, so it takes no bootstrap host.")
        prefill = replace(config, disaggregation_mode="prefill", disaggregation_bootstrap_port=0, dp_size=1)
        configs = [*[replace(config, disaggregation_mode="decode")] * config.dp_size, prefill]
    count = len(configs)
    return [
        (own, Placement(replica=replica, replicas_here=count, memory_share=1 / count))
        for replica, own in enumerate(configs)
    ]


def open_host(config: EngineConfig, first: WorkerProcess, replica_count: int) -> Host:
    """`first` was started before the settings were known."""
    if config.ray_address is None:
        return LocalHost(first)
    first.stop()
    from tokenloom._cluster.ray_host import RayHost

    return RayHost(config, replica_count)

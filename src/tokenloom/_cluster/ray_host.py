"""Has Ray place each worker, as an actor. A worker that is restarted is a new actor, on any node."""

import logging
import os
import socket as sockets
import threading
from concurrent.futures import Future
from typing import Any

import msgspec
import zmq
from msgspec.structs import replace

from tokenloom._cluster.secure import new_salt, secure_caller
from tokenloom._cluster.worker import Death
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.placement import Placement

try:
    import ray
    from ray.exceptions import GetTimeoutError, RayError
except ImportError:
    raise StartupError("--ray-address needs Ray: pip install 'tokenloom[ray]'.") from None

from tokenloom._cluster.ray_actor import WorkerActor

_PLACEMENT_SECONDS = 120.0  # an autoscaler may have to start a node
_CONNECT_SECONDS = 10
_HEARTBEAT_SECONDS = 2
_END_SECONDS = 10
_DISCONNECTS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED


class RayHost:
    def __init__(self, config: EngineConfig, replica_count: int) -> None:
        self._owns_session = not ray.is_initialized()
        if self._owns_session:
            _join(str(config.ray_address))
        try:
            self._cpus = _cpus_for_each(config, replica_count)
        except StartupError:
            self.close()
            raise
        self._gpus = _gpus_for_each(config, replica_count)
        self._actors = ray.remote(WorkerActor).options(
            num_cpus=self._cpus,
            num_gpus=self._gpus,
            scheduling_strategy="SPREAD",
            max_concurrency=2,
        )

    def start(self, config: EngineConfig, placement: Placement) -> "RayWorker":
        placement = replace(placement, replicas_here=1, memory_share=1.0, most_threads=self._cpus)
        if config.device == "auto" and not self._gpus:  # or it might take a GPU that Ray has not given it
            config = replace(config, device="cpu", mem_fraction_static=None, cuda_graph_max_bs_decode=None)
        return RayWorker(self._actors, config, placement)

    def close(self) -> None:
        if self._owns_session:
            self._owns_session = False
            ray.shutdown()


class RayWorker:
    """A thread makes every call to Ray that may block."""

    shares_memory = False

    def __init__(self, actors: Any, config: EngineConfig, placement: Placement) -> None:
        self.started: Future[None] = Future()
        self.started.set_running_or_notify_cancel()
        self.exit_fd, self._held = os.pipe()
        self._secret, self._salt = str(config.cluster_secret), new_salt()
        self._address = ""
        self._death: Death | None = None
        self._has_connected = self._is_killed = False
        self._stopping = threading.Lock()
        self._actor = actors.remote()
        self._thread = threading.Thread(
            target=self._follow, args=(config, placement), name="ray", daemon=True
        )
        self._thread.start()

    def attach(self, socket: zmq.Socket[bytes]) -> zmq.Socket[bytes]:
        secure_caller(socket, self._secret, self._salt)
        socket.setsockopt(zmq.IPV6, "[" in self._address)
        socket.setsockopt(zmq.RECONNECT_IVL, -1)  # messages would be lost in between, and nobody would know
        socket.setsockopt(zmq.CONNECT_TIMEOUT, 1000 * _CONNECT_SECONDS)
        socket.setsockopt(zmq.HEARTBEAT_IVL, 1000 * _HEARTBEAT_SECONDS)
        socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, 1000 * _CONNECT_SECONDS)
        disconnects = socket.get_monitor_socket(_DISCONNECTS)
        socket.connect(self._address)
        return disconnects

    def remove_address(self) -> None:
        self._has_connected = True

    def death(self) -> Death:
        if self._death is not None:
            return self._death
        if self._has_connected:
            return Death(f"The connection to the worker at {self._address} was lost.", "outside")
        return Death(
            f"The worker at {self._address} cannot be reached, or has another cluster secret.", "refusal"
        )

    def kill(self) -> None:
        self._is_killed = True

    def stop(self) -> None:
        with self._stopping:
            actor, self._actor = self._actor, None
            if actor is None:
                return
            if self._address:  # a worker that hangs would outlive its actor
                ray.wait([actor.end.remote(self._is_killed)], timeout=_END_SECONDS)
            ray.kill(actor)
            self._thread.join(_END_SECONDS)
            os.close(self.exit_fd)

    def _follow(self, config: EngineConfig, placement: Placement) -> None:
        actor = self._actor
        try:
            if ray.get(actor.has_secret.remote(), timeout=_PLACEMENT_SECONDS):
                config = replace(config, cluster_secret=None)  # so that it stays off the network
            starting = actor.start.remote(
                msgspec.json.encode(config), msgspec.json.encode(placement), self._salt
            )
            self._address = ray.get(starting)
            self.started.set_result(None)
            self._death = ray.get(actor.wait.remote())
        except GetTimeoutError:
            self._death = Death(
                f"Ray found no room for a worker in {_PLACEMENT_SECONDS:g} seconds.", "refusal"
            )
        except (RayError, OSError) as error:
            reason = str(error).strip().splitlines()[-1].rstrip(".")
            self._death = Death(f"Ray lost the worker, with {type(error).__name__}: {reason}.", "outside")
        finally:
            if not self.started.done():
                self.started.set_exception(StartupError(self.death().cause))
            os.close(self._held)


def _join(address: str) -> None:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if address != "auto" and not (host and port.isdecimal() and len(port) <= 5):
        raise StartupError(f"--ray-address must be HOST:PORT or auto, not {address!r}.")
    try:
        if address != "auto":  # Ray itself would go on trying for many minutes
            sockets.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, OverflowError, RuntimeError, RayError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise StartupError(f"Cannot join the Ray cluster at {address!r}: {reason}.") from None


def _cpus_for_each(config: EngineConfig, replica_count: int) -> int:
    """Returns `threads`, or else the most CPUs with which all replicas fit the cluster's nodes."""
    nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    if config.threads is not None:
        return config.threads
    for cpus in range(max(nodes, default=0), 0, -1):
        if sum(node // cpus for node in nodes) >= replica_count:
            return cpus
    raise StartupError(
        f"The Ray cluster has {sum(nodes)} CPUs, which is too few for {replica_count} replicas."
    )


def _gpus_for_each(config: EngineConfig, replica_count: int) -> int:
    """With `--device auto`, every replica has GPUs or none has, since they must compute the same bits."""
    if config.device == "auto":
        nodes = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
        return config.tp_size if sum(node // config.tp_size for node in nodes) >= replica_count else 0
    return config.tp_size if config.device == "cuda" else 0

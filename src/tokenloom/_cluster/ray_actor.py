"""Runs on a Ray node: starts an ordinary worker process, and relays its socket over TCP."""

import os
import select
import threading

import msgspec
import ray
import zmq
from msgspec.structs import replace

from tokenloom._cluster.process import WorkerProcess
from tokenloom._cluster.secure import secure_listener
from tokenloom._cluster.worker import Death
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.placement import SECRET_VARIABLE, Placement


class WorkerActor:
    """`end` runs beside `wait`, so it needs a concurrency of two. The worker ends with this process."""

    def __init__(self) -> None:
        self._process: WorkerProcess | None = None

    def has_secret(self) -> bool:
        return bool(os.environ.get(SECRET_VARIABLE))

    def start(self, config_json: bytes, placement_json: bytes, salt: bytes) -> str:
        """Returns the address to connect to."""
        config = msgspec.json.decode(config_json, type=EngineConfig)
        secret = config.cluster_secret or os.environ[SECRET_VARIABLE]
        placement = msgspec.json.decode(placement_json, type=Placement)
        if config.device != "cuda" and not placement.is_restart:
            placement = replace(placement, memory_share=_share_of_node())

        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        inner, outer = context.socket(zmq.DEALER), context.socket(zmq.DEALER)
        for socket in (inner, outer):
            socket.setsockopt(zmq.SNDHWM, 0)
            socket.setsockopt(zmq.RCVHWM, 0)
        secure_listener(outer, secret, salt)
        host = ray.util.get_node_ip_address()
        outer.setsockopt(zmq.IPV6, ":" in host)
        outer.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        address = outer.getsockopt_string(zmq.LAST_ENDPOINT)

        process = self._process = WorkerProcess()
        process.attach(inner)
        process.configure(
            msgspec.json.encode(replace(config, cluster_secret=secret)), msgspec.json.encode(placement)
        )
        threading.Thread(target=_relay, args=(process, inner, outer), name="relay", daemon=True).start()
        return address

    def wait(self) -> Death:
        assert self._process is not None
        select.select([self._process.exit_fd], [], [])
        return self._process.death()

    def end(self, at_once: bool) -> None:
        if self._process is not None:
            if at_once:
                self._process.kill()
            self._process.stop()


def _relay(process: WorkerProcess, inner: zmq.Socket[bytes], outer: zmq.Socket[bytes]) -> None:
    inner.poll()
    process.remove_address()
    zmq.proxy(inner, outer)


def _share_of_node() -> float:
    context = ray.get_runtime_context()
    node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
    return float(context.get_assigned_resources()["CPU"] / node["Resources"]["CPU"])

"""SGLang's two gRPC services. They only translate: each operation is the handler of an HTTP route."""

import os

from tokenloom._protocol.errors import StartupError

# Its own log would repeat a start-up error, and report each client that leaves.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# Where Python has no vfork, gRPC's threads would start again in a new worker, and could abort it before exec.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

try:
    from tokenloom._api.grpc.server import GrpcServer
except ModuleNotFoundError as error:
    raise StartupError(
        f"gRPC needs the module {error.name}, which is missing: run pip install 'tokenloom[grpc]'."
    ) from None

__all__ = ["GrpcServer"]

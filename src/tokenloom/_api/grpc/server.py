"""Serves both services, health and reflection on one port, on the loop that serves HTTP."""

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tokenloom._api.access import Access
from tokenloom._api.grpc import runtime_service, scheduler_service
from tokenloom._api.grpc.call import service_handler
from tokenloom._api.grpc.health_service import StandardHealth
from tokenloom._api.service import Services
from tokenloom._api.transport.connections import connection_limit
from tokenloom._frontend.requests.budget import Budget
from tokenloom._frontend.requests.limits import MAX_BODY_BYTES
from tokenloom._protocol.errors import StartupError

_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server would silently take half of the calls
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    ("grpc.max_send_message_length", -1),
    # Routers ping every 10 seconds, also with no call open. By default that gets them disconnected.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
)


class GrpcServer:
    """Listens from construction on, and answers after `start`. `host` is a numeric address."""

    def __init__(self, services: Services, access: Access, budget: Budget, host: str, port: int) -> None:
        most_connections = ("grpc.max_allowed_incoming_connections", connection_limit())
        self._server = grpc.aio.server(options=(*_OPTIONS, most_connections))
        schemas = {
            scheduler_service.SCHEMA: scheduler_service.methods(services),
            runtime_service.SCHEMA: runtime_service.methods(),
        }
        self._server.add_generic_rpc_handlers(
            [
                service_handler(schema, methods, services, access, budget)
                for schema, methods in schemas.items()
            ]
        )
        names = [schema.full_name for schema in schemas]
        health_pb2_grpc.add_HealthServicer_to_server(StandardHealth(services, names), self._server)
        names += [health_pb2.DESCRIPTOR.services_by_name["Health"].full_name, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)

        address = f"[{host}]" if ":" in host else host
        try:
            port = self._server.add_insecure_port(f"{address}:{port}")
        except RuntimeError:
            raise StartupError(
                f"Cannot serve gRPC on {host} port {port}: it is already in use, or not permitted."
            ) from None
        self.url = f"grpc://{address}:{port}"

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, grace_seconds: float) -> None:
        """Takes no more calls, and cancels those that outlast the grace. A second call may shorten that."""
        await self._server.stop(grace_seconds)

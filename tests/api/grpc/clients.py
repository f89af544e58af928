"""Clients as a user would make them: the router's stubs, and protoc's for the file that we ship."""

import contextlib
import functools
import importlib
import sys
import tempfile
from importlib import resources
from pathlib import Path

import grpc
import httpx
import pytest
from google.protobuf.message_factory import GetMessageClass
from grpc_tools import protoc
from smg_grpc_proto.generated import sglang_scheduler_pb2

from tests.api.router.launcher import grpc_url

PROTO = Path(str(resources.files("tokenloom"))) / "_api/grpc/runtime.proto"
KEY, ADMIN_KEY = "key", "admin-key"
COUNT = "1, 2, 3, 4, 5,"


def compile_proto(output_flag):
    includes = (PROTO.parent, resources.files("grpc_tools") / "_proto")
    assert protoc.main(["protoc", *(f"-I{path}" for path in includes), output_flag, PROTO.name]) == 0


@functools.cache
def runtime_messages():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        compile_proto(f"--python_out={folder}")
        patch.setattr(sys, "path", [folder, *sys.path])
        return importlib.import_module("runtime_pb2")


class Stub:
    """`stub.Method(field=...)` makes a call. A streaming method gives an iterator that can be cancelled."""

    def __init__(self, channel, messages, key):
        (self._service,) = messages.DESCRIPTOR.services_by_name.values()
        self._channel = channel
        self._metadata = [("authorization", f"Bearer {key}")] if key else []

    def __getattr__(self, name):
        method = self._service.methods_by_name[name]
        request, reply = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        kind = self._channel.unary_stream if method.server_streaming else self._channel.unary_unary
        call = kind(f"/{self._service.full_name}/{name}", request.SerializeToString, reply.FromString)
        return lambda **fields: call(request(**fields), metadata=self._metadata, timeout=120)


class Clients:
    def __init__(self, channel, http, key):
        self.channel = channel
        self.http = http
        self.scheduler = Stub(channel, sglang_scheduler_pb2, key)
        self.runtime = Stub(channel, runtime_messages(), key)

    def post(self, path, **body):
        return self.http.post(path, json=body).raise_for_status().json()

    def running(self):
        return self.scheduler.GetLoads().aggregate.total_reqs


@contextlib.contextmanager
def connect(server, key=KEY, options=()):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with (
        grpc.insecure_channel(grpc_url(server).removeprefix("grpc://"), options) as channel,
        httpx.Client(base_url=server.url, headers=headers, timeout=120) as http,
    ):
        yield Clients(channel, http, key)


def failure(method, **fields):
    """The name of the call's status, and its details."""
    with pytest.raises(grpc.RpcError) as caught:
        reply = method(**fields)
        if isinstance(reply, grpc.Call):
            list(reply)
    return caught.value.code().name, caught.value.details()

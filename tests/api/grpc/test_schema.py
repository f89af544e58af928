from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.api.grpc.clients import PROTO, compile_proto, failure

SERVICES = ("sglang.grpc.scheduler.SglangScheduler", "sglang.runtime.v1.SglangService")


def test_the_compiled_schema_is_that_of_the_proto_file(tmp_path):
    compile_proto(f"--descriptor_set_out={tmp_path / 'fresh'}")
    fresh = FileDescriptorSet.FromString((tmp_path / "fresh").read_bytes())
    assert FileDescriptorSet.FromString(PROTO.with_suffix(".binpb").read_bytes()) == fresh, (
        f"in {PROTO.parent}, run: python -m grpc_tools.protoc -I. -oruntime.binpb runtime.proto"
    )


def test_reflection_describes_both_services_and_every_method_is_served_behind_the_key(rpc):
    database = ProtoReflectionDescriptorDatabase(rpc.channel)
    assert {*SERVICES, "grpc.health.v1.Health"} <= set(database.get_services())
    pool, missing = DescriptorPool(database), []
    for service in SERVICES:
        for method in pool.FindServiceByName(service).methods:
            if method.name == "HealthCheck":
                continue
            call = rpc.channel.unary_stream(f"/{service}/{method.name}")
            code, _ = failure(call, request=b"", timeout=60)  # with no key, so nothing happens
            if code != "UNAUTHENTICATED":
                missing.append((method.name, code))
    assert missing == [("SubscribeKvEvents", "UNIMPLEMENTED")]

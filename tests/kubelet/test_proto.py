import importlib
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from devlet.kubelet import methods, proto

SOURCES = sorted(Path(proto.__file__).parents[2].glob("*/proto/*.proto"))
GENERATOR = Path(__file__).parents[2] / "dev/scripts/generate_proto.py"


def committed(source):
    return vars(importlib.import_module(f"devlet.{source.parents[1].name}.proto.{source.stem}_pb2"))


def messages(module):
    return {name: value for name, value in module.items() if hasattr(value, "DESCRIPTOR")}


def file_of(module):
    return next(iter(messages(module).values())).DESCRIPTOR.file


@pytest.fixture(scope="module")
def regenerated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proto")
    subprocess.run([sys.executable, GENERATOR, folder], check=True)
    return folder


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.name)
def test_committed_module_matches_its_source(source, regenerated):
    """By meaning, since the bytes may differ between releases of protoc. `make proto` puts it right."""
    fresh = runpy.run_path(str(regenerated / f"{source.stem}_pb2.py"))
    old, new = (FileDescriptorProto.FromString(file_of(module).serialized_pb) for module in (committed(source), fresh))
    assert old == new
    stubs = source.with_name(f"{source.stem}_pb2.pyi").read_text()
    for name, message in messages(fresh).items():
        stub = stubs.partition(f"\nclass {name}(")[2].partition("\nclass ")[0]
        assert stub
        assert all(f"\n    {field.name}: " in stub for field in message.DESCRIPTOR.fields)


def test_methods_are_those_of_the_sources():
    declared = {
        (f"/{service.full_name}/{method.name}", method.input_type.name, method.output_type.name)
        for source in SOURCES
        for service in file_of(committed(source)).services_by_name.values()
        for method in service.methods
    }
    used = [value for value in vars(methods).values() if isinstance(value, methods.Method)]
    used += [methods.PREPARE["v1.DRAPlugin"], methods.UNPREPARE["v1.DRAPlugin"]]
    used.append(methods.WATCH_RESOURCES["v1.DRAResourceHealth"])
    assert {(method.path, method.request.__name__, method.reply.__name__) for method in used} == declared


@pytest.mark.parametrize("imports", ["vendor_pb2, devlet.kubelet.methods", "devlet.kubelet.methods, vendor_pb2"])
def test_vendors_copy_of_a_protocol_loads_beside_ours(tmp_path, imports):
    (tmp_path / "vendor.proto").write_text(Path(proto.__file__).with_name("deviceplugin.proto").read_text())
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--python_out=.", "vendor.proto"]
    subprocess.run(protoc, cwd=tmp_path, check=True)
    program = f"""
import {imports}
from google.protobuf import descriptor_pool
assert descriptor_pool.Default().FindMessageTypeByName("v1beta1.Device").file.name == "vendor.proto"
sent = devlet.kubelet.methods.REGISTER.request(endpoint="a.sock").SerializeToString()
print(vendor_pb2.RegisterRequest.FromString(sent).endpoint)
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("a.sock\n", "")

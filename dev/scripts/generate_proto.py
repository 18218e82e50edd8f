"""Write the message modules beside the .proto files.

protoc's own Python output registers in the process-wide pool and demands a protobuf as new as protoc, so only
its descriptors and type stubs are kept.
"""

import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_tools import protoc

PACKAGE = Path(__file__).parents[2] / "src/devlet"
MODULE = """# Generated from {source} by `make proto`. Do not edit.
from devlet.platform.descriptors import load

globals().update(load({descriptor!r}))
"""


def generate(source: Path, output: Path) -> None:
    with tempfile.NamedTemporaryFile() as descriptors:
        flags = [f"-I{source.parent}", f"--descriptor_set_out={descriptors.name}", f"--pyi_out={output}"]
        if protoc.main(["protoc", *flags, source.name]):
            sys.exit(f"protoc refused {source}")
        [file] = FileDescriptorSet.FromString(descriptors.read()).file
    module = MODULE.format(source=source.name, descriptor=file.SerializeToString(deterministic=True))
    (output / f"{source.stem}_pb2.py").write_text(module)


if __name__ == "__main__":
    for proto in sorted(PACKAGE.glob("*/proto/*.proto")):
        generate(proto, Path(sys.argv[1]) if sys.argv[1:] else proto.parent)

"""Builds protobuf message classes at import time. The generated `*_pb2.py` modules call this.

protoc's own output registers each message in protobuf's default pool, which refuses a second copy of a name. A vendor's
SDK that a driver imports may carry the same kubelet protocols, so devlet gives each file a pool of its own.
"""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def load(serialized_file: bytes) -> dict[str, object]:
    """The message classes of one serialized FileDescriptorProto, by name."""
    pool = descriptor_pool.DescriptorPool()
    proto = descriptor_pb2.FileDescriptorProto.FromString(serialized_file)
    pool.Add(proto)
    messages = pool.FindFileByName(proto.name).message_types_by_name
    return {name: message_factory.GetMessageClass(message) for name, message in messages.items()}

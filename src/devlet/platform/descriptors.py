"""Protobuf message classes from their descriptors."""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def load(serialized_file: bytes) -> dict[str, object]:
    """One file's message classes, in a pool of their own.

    The default pool refuses a second copy of a name, and a vendor's SDK may carry these same protocols.
    """
    pool = descriptor_pool.DescriptorPool()
    proto = descriptor_pb2.FileDescriptorProto.FromString(serialized_file)
    pool.Add(proto)
    messages = pool.FindFileByName(proto.name).message_types_by_name
    return {name: message_factory.GetMessageClass(message) for name, message in messages.items()}

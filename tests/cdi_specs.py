"""Makes the CDI specs that a vendor's tool would write."""

import json

KIND = "vendor.example.com/npu"


def device(name, *nodes, **edits):
    listed = [{"path": f"/dev/{node}"} if isinstance(node, str) else node for node in nodes]
    return {"name": name, "containerEdits": {"deviceNodes": listed, **edits}}


def spec(*devices, **fields):
    return json.dumps({"cdiVersion": "0.6.0", "kind": KIND, "devices": devices, **fields})

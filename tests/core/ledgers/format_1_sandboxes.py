"""What format-1-sandboxes.db holds: the fields that format 1 gained for sharing, claim status and sandboxes."""

from devlet import Claim, Counter, Device, Edits
from devlet.core.record import Attachment


def _attachment(sandbox, **fields):
    pod = {"pod_namespace": "default", "pod_name": f"pod-{sandbox}", "pod_uid": f"uid-{sandbox}"}
    return Attachment(sandbox=sandbox, netns=f"/var/run/netns/cni-{sandbox}", boot="boot-1", **pod, **fields)


RECORDS = {
    "dra-attached": {
        "api": "dra",
        "slots": {"storage/share-1": "storage"},
        "devices": (Device("storage", "storage", shares=64, consumes={Counter("eth1", "rate", "10G"): "1G"}),),
        "claim": Claim("default", "storage", "claim-uid"),
        "request": "net",
        "consumed": {"storage/share-1": {"shares": "1", "rate": "100M"}},
        "pod_claim": "storage",
        "has_metadata": True,
        "begun_boot": "boot-1",
        "prepared_boot": "boot-1",
        "edits": Edits(),
        "reports": {"storage": {"networkData": {"interfaceName": "net1", "ips": ["192.0.2.7/24"]}}},
        "reported": [{"device": "storage", "data": {"cniVersion": "1.0.0"}}],
        "attachments": {
            "a": _attachment("a", inode=4026532001, rank=1, stage="attached", state={"result": {"ips": [None]}}),
            "b": _attachment("b", inode=None, rank=0, stage="attaching", state={}),
            "c": _attachment("c", inode=4026532003, rank=0, stage="detaching", state={"name": "né"}),
        },
    }
}

"""All that format-1.db holds."""

from devlet import Device, DeviceNode, Edits, Mount, OciHook, Version
from devlet.model.allocation import Claim

EVERY_EDIT = Edits(
    env={"BITSTREAM": "fft", "GREETING": "grüß dich"},
    device_nodes=[
        DeviceNode("/dev/fpga0", "/dev/fpga", permissions="rwm"),
        DeviceNode(container_path="/dev/disk", permissions="r", type="b", major=259, minor=3),
    ],
    mounts=[Mount("/opt/fpga/lib", "/usr/lib/fpga", read_only=True)],
    annotations={"fpga.example.com/slot": "3"},
    oci_hooks=[OciHook("createContainer", ["/opt/fpga/hook", "--link"], env={"LEVEL": "2"}, timeout_seconds=7)],
    groups=[44, 109],
)
EVERY_FIELD = Device(
    "b0",
    "board",
    attributes={"model": "u250", "lanes": 16, "cooled": True, "firmware": Version("1.2.0")},
    capacity={"memory": "16Gi", "cells": 1728},
    shares=2,
    numa_node=1,
    edits=EVERY_EDIT,
    fault="too hot",
    data={"address": "0000:3b:00.0", "banks": [0, 1.5, None]},
    slot_ids=("left", "right"),
)
BLANK = {
    "params": {},
    "state": {},
    "claim": None,
    "request": "",
    "admin": False,
    "resource": "",
    "pod": "",
    "pod_uids": (),
    "begun_boot": "boot-1",
    "prepared_boot": "",
    "edits": None,
    "answered": None,
    "started": False,
    "releasing": False,
    "release_error": "",
}
PREPARED = {"prepared_boot": "boot-1", "edits": Edits(env={"BITSTREAM": "idle"})}
ANSWERED = {**PREPARED, "answered": Edits(env={"BITSTREAM": "idle"}, device_nodes=["/dev/fpga1"])}
STARTED = {**ANSWERED, "started": True, "pod": "team/serve", "pod_uids": ("pod-uid-3",)}
FAILING = {"releasing": True, "release_error": "OSError: the reset timed out"}


def _holding(device):
    return {**BLANK, "slots": {device: device}, "devices": (Device(device, "board"),)}


def _dra(device, **fields):
    return {
        **_holding(device),
        "api": "dra",
        "claim": Claim("team", device, f"uid-{device}"),
        "request": "fpga",
        **fields,
    }


def _dp(device, **fields):
    return {**_holding(device), "api": "device-plugin", "resource": "fpga.example.com/board", **fields}


RECORDS = {
    "dra-begun": _dra("c1", state={"driver": "nvme"}),
    "dra-prepared": _dra(
        "c2",
        slots={"c2": "c2", "b0-0-5d41402a": "b0"},
        devices=(Device("c2", "board"), EVERY_FIELD),
        params={"bitstream": "fft", "clock": {"mhz": 250}},
        state={"undo": [{"path": "/sys/x", "was": 1}], "flashed": True, "note": None},
        pod="team/train",
        pod_uids=("pod-uid-1", "pod-uid-2"),
        prepared_boot="boot-1",
        edits=EVERY_EDIT,
    ),
    "dra-earlier-boot": _dra("c3", begun_boot="boot-0", prepared_boot="boot-0", edits=Edits()),
    "dra-adopted": _dra("c4", prepared_boot="boot-1", pod_uids=("pod-uid-4",)),
    "dra-admin": _dra("c2", **PREPARED, admin=True, claim=Claim("ops", "monitor", "uid-monitor")),
    "dra-releasing": _dra("c5", **PREPARED, releasing=True),
    "dra-failing": _dra("c6", **PREPARED, **FAILING, state={"driver": "nvme"}),
    "dp-begun": _dp("p1"),
    "dp-prepared": _dp("p2", **PREPARED),
    "dp-answered": _dp("p3", **ANSWERED),
    "dp-started": _dp("b0", **STARTED, slots={"right": "b0"}, devices=(EVERY_FIELD,), state={"vf": 2}),
    "dp-adopted": _dp("p4", prepared_boot="boot-1", edits=Edits(), started=True, pod_uids=("pod-uid-5",)),
    "dp-releasing": _dp("p5", **STARTED, releasing=True),
    "dp-failing": _dp("p6", **STARTED, **FAILING),
}
QUARANTINED_IN_EVERY_BOOT = {
    "q2": "its ledger record may have been lost (see ledger.db.damaged-0badf00d); check the device, then run"
    " 'devlet clear'"
}
QUARANTINED = {"q1": "it smells", **QUARANTINED_IN_EVERY_BOOT}

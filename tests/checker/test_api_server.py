"""Slices as Go writes them. The samples are one slice, which a real 1.33.4 API server gave as protobuf and as JSON."""

import base64
import contextlib
import http.client
import json
from asyncio import to_thread
from pathlib import Path

import pytest

from devlet.checker.api_server import LenientApiServer, decode_protobuf
from devlet.sim import Release
from devlet.sim.controlplane.http import ApiError

SAMPLES = json.loads(Path(__file__).with_name("slices-from-1.33.json").read_text())


@pytest.mark.parametrize("version", SAMPLES)
def test_slice_reads_as_its_json_does(version):
    spec = json.loads(json.dumps(SAMPLES[version]["spec"]))
    [device] = spec["devices"]
    del device.get("basic", device)["taints"][0]["timeAdded"]  # the server sets it

    read = decode_protobuf(base64.b64decode(SAMPLES[version]["protobuf"]))

    assert (read["apiVersion"], read["spec"]) == (f"resource.k8s.io/{version}", spec)
    assert (read["metadata"]["name"], read["metadata"]["labels"]) == ("toy", {"a": ""})


def field(number, *parts):
    """A length-delimited field, written by hand so that it does not depend on the .proto file."""
    body = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    return bytes([number << 3 | 2, len(body)]) + body


def request(version, kind, *fields):
    return b"k8s\0" + field(1, field(1, f"resource.k8s.io/{version}"), field(2, kind)) + field(2, *fields)


@pytest.mark.parametrize(
    ("version", "sent", "read"),
    [
        (
            "v1alpha3",
            field(2, field(2, field(1, "m"), field(2, field(1, "1Gi")))),
            {"basic": {"capacity": {"m": "1Gi"}}},
        ),
        ("v1", field(3, field(1, "m"), field(2, field(1, field(1, "1Gi")))), {"capacity": {"m": {"value": "1Gi"}}}),
        ("v1", b"\x60\x01", {"allowMultipleAllocations": True}),
    ],
)
def test_versions_that_have_no_sample(version, sent, read):
    body = request(version, "ResourceSlice", field(2, field(3, ""), field(6, field(1, "d"), sent)))

    assert decode_protobuf(body)["spec"] == {"devices": [{"name": "d", **read}]}


def test_delete_keeps_its_preconditions_and_another_kind_is_unsupported():
    assert decode_protobuf(request("v1", "DeleteOptions", field(2, field(1, "u"))))["preconditions"] == {"uid": "u"}
    with pytest.raises(ApiError) as refusal:
        decode_protobuf(request("v1", "ResourceClaim"))
    assert refusal.value.code == 415


async def test_api_server_stores_one_and_refuses_each_cut_copy(tmp_path):
    # A slice to create has no resourceVersion, so that field gets a number that is not read.
    body = base64.b64decode(SAMPLES["v1beta2"]["protobuf"]).replace(b"\x32\x03252", b"\x22\x03252")
    api = LenientApiServer(tmp_path, Release.parse("1.33.4", True), "other", {}, True)

    def post(data):
        with contextlib.closing(http.client.HTTPConnection(api.url.removeprefix("http://"))) as connection:
            connection.request("POST", "/apis/resource.k8s.io/v1beta2/resourceslices", data)
            return connection.getresponse().status

    await api.start()
    try:
        assert await to_thread(lambda: {post(body[:end]) for end in range(4, len(body) - 4, 37)}) == {400}
        assert await to_thread(post, body) == 201
    finally:
        await api.stop()
    assert api.slices.get("toy")["spec"]["pool"]["generation"] == 300


async def test_version_that_the_release_lacks_is_not_blamed_on_the_simulator(tmp_path):
    api = LenientApiServer(tmp_path, Release.parse("1.34.3"), "node-1", {}, True)
    older, leases = "/apis/resource.k8s.io/v1beta2/resourceslices", "/apis/coordination.k8s.io/v1/leases"

    def get(path):
        with contextlib.closing(http.client.HTTPConnection(api.url.removeprefix("http://"))) as connection:
            connection.request("GET", path)
            return connection.getresponse().status

    await api.start()
    try:
        assert [await to_thread(get, path) for path in (older, leases)] == [404, 404]
    finally:
        await api.stop()
    assert list(api.unserved) == [f"GET {leases}"]

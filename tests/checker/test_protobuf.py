"""Slices as Go writes them. The samples are one slice, which a real 1.33.4 API server gave as protobuf and as JSON."""

import base64
import contextlib
import http.client
import json
from asyncio import to_thread
from pathlib import Path

import pytest

from devlet.checker import protobuf
from devlet.checker.cluster import LenientApi
from devlet.sim import Release

SAMPLES = json.loads(Path(__file__).with_name("slices-from-1.33.json").read_text())


@pytest.mark.parametrize("version", SAMPLES)
def test_slice_reads_as_its_json_does(version):
    spec = json.loads(json.dumps(SAMPLES[version]["spec"]))
    [device] = spec["devices"]
    del device.get("basic", device)["taints"][0]["timeAdded"]  # the server sets it

    read = protobuf.decoded(base64.b64decode(SAMPLES[version]["protobuf"]))

    assert (read["apiVersion"], read["spec"]) == (f"resource.k8s.io/{version}", spec)
    assert (read["metadata"]["name"], read["metadata"]["labels"]) == ("toy", {"a": ""})


async def test_api_server_stores_one_and_refuses_each_cut_copy(tmp_path):
    # A slice to create has no resourceVersion, so that field gets a number that is not read.
    body = base64.b64decode(SAMPLES["v1beta2"]["protobuf"]).replace(b"\x32\x03252", b"\x22\x03252")
    api = LenientApi(tmp_path, Release.parse("1.33.4", True), "other", {}, True)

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

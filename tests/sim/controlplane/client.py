"""An HTTP client for the simulated API server, which shares no code with it, and the objects that tests send."""

import asyncio
import http.client
import json
from urllib.parse import urlsplit

SLICES = "/apis/resource.k8s.io/v1/resourceslices"
TAINT = {"key": "example.com/hot", "effect": "NoSchedule"}
SETS = [{"name": "card", "counters": {"memory": {"value": "2"}}}]


async def call(node, method, path, body=None, token=None):
    """Return the status code, followed by the JSON of each line of the body."""

    def fetch():
        connection = http.client.HTTPConnection(urlsplit(node.api.url).netloc, timeout=20)
        headers = {"Authorization": f"Bearer {token or node.api.token}", "Content-Type": "application/json"}
        if method == "PATCH":
            headers["Content-Type"] = "application/merge-patch+json"
        try:
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, *map(json.loads, response.read().splitlines())
        finally:
            connection.close()

    return await asyncio.to_thread(fetch)


def a_slice(devices=({"name": "a"},), version="v1", driver="example.com", **pool):
    pool = {"name": "node-1", "generation": 1, "resourceSliceCount": 1} | pool
    return {
        "apiVersion": f"resource.k8s.io/{version}",
        "kind": "ResourceSlice",
        "metadata": {"generateName": "node-1-"},
        "spec": {"driver": driver, "nodeName": "node-1", "pool": pool, "devices": list(devices)},
    }


def part(name, memory):
    return {"name": name, "consumesCounters": [{"counterSet": "card", "counters": {"memory": {"value": str(memory)}}}]}


def shared(**policy):
    capacity = {"memory": {"value": "8", "requestPolicy": policy}}
    return {"name": "a", "allowMultipleAllocations": True, "capacity": capacity}


async def post(node, devices, sets=(), query="", **pool):
    body = a_slice(devices, **pool)
    body["spec"]["sharedCounters"] = list(sets)
    return await call(node, "POST", SLICES + query, body)

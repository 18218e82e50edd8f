"""Reads and deletes single pods. A pod is named by its UID too, because a StatefulSet gives its name to the next."""

from devlet.kube.access import Access
from devlet.kube.api import ApiError, Object, segment

# A static pod has another UID in the API server. This annotation has the one that the node knows it by.
_MIRROR = "kubernetes.io/config.mirror"


def _path(pod: str) -> str:
    namespace, _, name = pod.partition("/")
    return f"/api/v1/namespaces/{segment(namespace)}/pods/{segment(name)}"


async def get_pod(access: Access, pod: str, uid: str) -> Object | None:
    """`pod` is NAMESPACE/NAME. None if that pod has gone."""
    found = await (await access.client()).request_unless_missing("GET", _path(pod))
    metadata = found["metadata"] if found else {}
    return found if uid in (metadata.get("uid"), (metadata.get("annotations") or {}).get(_MIRROR)) else None


async def delete_pod(access: Access, pod: str, uid: str) -> bool:
    """Delete the pod with its usual grace period. False if it has gone already."""
    options = {"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": {"uid": uid}}
    try:
        await (await access.client()).request("DELETE", _path(pod), options)
    except ApiError as error:
        if error.status not in (404, 409):  # 409 means that another pod has the name.
            raise
        return False
    return True

"""python -m dev.soak.program FOLDER ID... HOOK: the program of the soak's `exec` entry.

It holds each lock in its own process, so a hook that outlived a killed agent would clash with the next one.
"""

import json
import os
import sys
from pathlib import Path

import devlet
from dev.soak.driver import work


def main(folder: str, *arguments: str) -> None:
    *ids, hook = arguments
    if hook == "discover":
        nodes = {id: [{"hostPath": "/dev/null", "containerPath": f"/dev/locks/{id}"}] for id in ids}
        devices = [{"id": id, "resource": "lock", "edits": {"deviceNodes": nodes[id]}, "occupies": [id]} for id in ids]
        print(json.dumps(devices))
    elif hook == "metrics":
        print(json.dumps({id: {"present": 1} for id in ids}))
    else:
        try:
            work(Path(folder), hook, os.environ["DEVLET_ALLOCATION"], os.environ["DEVLET_DEVICES"].split())
        except devlet.Rejected as error:
            print(error, file=sys.stderr)
            sys.exit(os.EX_DATAERR)


if __name__ == "__main__":
    main(*sys.argv[1:])

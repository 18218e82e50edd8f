"""A shell driver with two boards, whose hooks each test writes."""

import fcntl
import json

from devlet.agent.host import NodeHost
from devlet.agent.per_driver.instance import make_driver
from devlet.config import load_config
from devlet.platform.root import HostRoot

NAME = "fpga.example.com"
RESOURCE = f"{NAME}/board"
BOARDS = """echo '[{"id": "a", "resource": "board"}, {"id": "b", "resource": "board"}]'"""
RECORD = 'cat >> "$1.jsonl"'
# A daemon that has left the session and closed each inherited descriptor. It has the file `alive` locked.
DAEMON = """
setsid bash -c 'for fd in $(ls /proc/$$/fd); do eval "exec $fd>&-"; done; exec flock alive sh -c ": > up; sleep 100"' &
until [ -e up ]; do sleep 0.01; done
"""


def discover_from(pattern):
    """A `discover` that lists one board for each file that matches."""
    item = '%s{"id": "%s", "resource": "board"}'
    each = f"""[ -e "$f" ] && printf '{item}' "$comma" "${{f##*/}}" && comma=,"""
    return f"printf '['; for f in {pattern}; do {each}; done; echo ']'"


class Script:
    def __init__(self, folder):
        self.folder, self.config = folder, folder / "devlet.yaml"
        folder.mkdir()

    def write(self, discover=BOARDS, prepare=RECORD, release=RECORD, on_monitor=":", **keys):
        hooks = {"discover": discover, "prepare": prepare, "release": release, "monitor": on_monitor}
        cases = "".join(f"{name})\n{body}\n;;\n" for name, body in hooks.items())
        (self.folder / "driver.sh").write_text(f"case $1 in\n{cases}esac\n")
        entry = {"type": "exec", "name": NAME, "command": ["sh", "./driver.sh"], **keys}
        self.config.write_text(json.dumps({"drivers": [entry]}))
        return self.config

    def driver(self, **hooks_and_keys):
        """The driver with no agent, so that a test can call its hooks."""
        [entry] = load_config(self.write(**hooks_and_keys))
        (self.folder / "data/exec").mkdir(parents=True, exist_ok=True)
        return make_driver(entry, NodeHost("node-1", HostRoot(self.folder), "/data"))

    def inputs(self, hook):
        file = self.folder / f"{hook}.jsonl"
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def has_live_process(self):
        with open(self.folder / "alive") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

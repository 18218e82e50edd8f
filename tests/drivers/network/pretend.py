"""Fake CNI plugins, and a pretend kernel for the driver to ask about links."""

import json
import shlex
from dataclasses import replace
from types import SimpleNamespace

from devlet.config import entry_for
from devlet.drivers.network import Networks
from devlet.drivers.network.netlink import Link
from devlet.sim import Request

NAME = "net.example.com"
_PLUGIN = r"""#!/bin/sh
read -r config
printf '%s\t' "${0##*/}" "$CNI_COMMAND" "$CNI_IFNAME" "$CNI_NETNS" "$CNI_CONTAINERID" "$CNI_PATH" "$CNI_ARGS" "$config
" >>"${0%/*}/calls"
[ -e "$0.$CNI_COMMAND" ] && . "$0.$CNI_COMMAND"
[ "$CNI_COMMAND" = ADD ] || exit 0
echo '{"by": "'"${0##*/}"'", "interfaces": [{"name": "'"$CNI_IFNAME"'", "mac": "02:00:00:00:00:99"},
  {"name": "'"$CNI_IFNAME"'", "mac": "02:00:00:00:00:07", "sandbox": "'"$CNI_NETNS"'"}],
  "ips": [{"address": "198.51.100.1/24", "interface": 0}, {"address": "192.0.2.'"${last:-7}"'/24", "interface": 1}]}'
"""


class Plugins:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True)
        (folder / "calls").touch()
        for name in ("main", "tuner", "leases", "host-device"):
            (folder / name).write_text(_PLUGIN)
            (folder / name).chmod(0o755)

    def on(self, plugin, command, script):
        (self.folder / f"{plugin}.new").write_text(script)
        (self.folder / f"{plugin}.new").rename(self.folder / f"{plugin}.{command}")

    def refuse(self, plugin, command, **error):
        self.on(plugin, command, f"echo {shlex.quote(json.dumps(error))}; exit 1")

    @property
    def calls(self):
        """The calls for pods. STATUS and GC are for a whole network, and come at any time."""
        return [call for call in self.all_calls if call.container]

    @property
    def all_calls(self):
        rows = [line.lstrip("\t").split("\t") for line in (self.folder / "calls").read_text().split("\n")[:-1]]
        keys = ("plugin", "command", "name", "netns", "container", "path", "args")
        return [SimpleNamespace(**dict(zip(keys, row, strict=False)), config=json.loads(row[-1])) for row in rows]

    def take(self):
        """The calls since the last time, such as "ADD main net1"."""
        lines = [f"{call.command} {call.plugin} {call.name}" for call in self.calls]
        (self.folder / "calls").write_text("")
        return lines


class Kernel:
    def __init__(self):
        self.on_node = {}
        self.in_pods = {"lo", "eth0"}

    def add(self, name, **more):
        index = max((link.index for link in self.on_node.values()), default=0) + 1
        self.on_node[name] = Link(**{"index": index, "name": name, "up": True, "carrier": True, "mtu": 1500, **more})

    def rename(self, link, name):
        self.on_node[name] = replace(self.on_node.pop(link.name), name=name)


def chain(*plugins, **more):
    return {"cniVersion": "1.1.0", "name": "lab", "plugins": list(plugins) or [{"type": "main"}], **more}


def entry(name=NAME, **settings):
    return entry_for(Networks, name=name, **settings)


def wants(resource="lab", name="device", *, driver=NAME, count=1, from_class=None, **parameters):
    return Request(driver, resource, name=name, count=count, parameters=parameters or None, class_parameters=from_class)


async def start(node, *entries):
    agent = await node.start_agent(*entries)
    await node.until(lambda: len(node.nri.plugins) == len(entries))
    return agent

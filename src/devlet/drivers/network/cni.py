"""Runs the host's CNI plugins, as version 1.1 of the CNI specification describes.

A plugin is a program that gets its command (such as ADD or DEL) in variables and its config as JSON on standard input.
A chain is a CNI config with a list of plugins, each of which gets the result of the one before it. This module keeps
no state: its caller remembers what was added, and owes a DEL for every ADD.
"""

import json
import os
import posixpath
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import devlet
from devlet.drivers.network.chains import Json, has_cached_results, ipam_of

_TEXT_LIMIT = 400
# The specification's error codes for a version, field, input or config that a plugin cannot take. A retry cannot help.
_FINAL_CODES = (1, 2, 6, 7)


class PluginError(Exception):
    """A plugin has failed. The message is shown on the pod, and quotes the plugin's own."""

    def __init__(self, program: str, command: str, said: str, *, code: object = None, answered: bool = True) -> None:
        super().__init__(f"the CNI plugin {program} failed in {command}: {said[:_TEXT_LIMIT]}")
        self.said = said[:_TEXT_LIMIT]
        self.final = code in _FINAL_CODES
        self.answered = answered
        """False if the plugin was killed, in which case it is unknown how much of its work it did."""
        self.index = 0
        """The plugin's place in its chain."""


@dataclass(frozen=True, kw_only=True)
class Call:
    """The arguments that all plugins of a chain get for one interface of one sandbox. STATUS and GC have no sandbox."""

    chain: Json
    container: str = ""
    netns: str = ""
    interface: str = ""
    args: Mapping[str, str] = field(default_factory=dict)
    capabilities: Mapping[str, Any] = field(default_factory=dict)


def _json_object(text: str) -> Json | None:
    try:
        value = json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _plugin_config(call: Call, index: int, previous: Json | None, more: Json | None = None) -> str:
    plugin = call.chain["plugins"][index]
    declared = plugin.get("capabilities") or {}
    config = {key: value for key, value in plugin.items() if key not in ("capabilities", "prevResult")}
    config.update(cniVersion=call.chain["cniVersion"], name=call.chain["name"])
    if wanted := {name: value for name, value in call.capabilities.items() if declared.get(name) is True}:
        config["runtimeConfig"] = wanted
    if previous is not None:
        config["prevResult"] = previous
    return json.dumps(config | (more or {}))


class Cni:
    def __init__(self, host: devlet.Host, folders: Sequence[str], timeout: float) -> None:
        self._host = host
        self._folders = folders
        self._timeout = timeout

    def find(self, program: str) -> str | None:
        for folder in self._folders:
            file = self._host.path(path := posixpath.join(folder, program))
            if os.path.isfile(file) and os.access(file, os.X_OK):
                return path
        return None

    def missing(self, program: str) -> str:
        return f"there is no program {program} in {' or '.join(self._folders)}; install it, or set cniPath"

    def add(self, call: Call) -> Json:
        """Run ADD for each plugin, and return the last result. The caller must call `delete` even if this fails."""
        result: Json | None = None
        for index, plugin in enumerate(call.chain["plugins"]):
            try:
                output = self._run(plugin["type"], "ADD", call, _plugin_config(call, index, result))
                if (result := _json_object(output)) is None:
                    raise PluginError(plugin["type"], "ADD", f"its result is not a JSON object: {output.strip()!r}")
            except PluginError as error:
                error.index = index
                raise
        assert result is not None
        return result

    def check(self, call: Call, result: Json) -> None:
        for index, plugin in enumerate(call.chain["plugins"]):
            self._run(plugin["type"], "CHECK", call, _plugin_config(call, index, result))

    def delete(self, call: Call, index: int, result: Json | None) -> None:
        """Run DEL for the plugin at `index`. The caller goes through the chain backwards."""
        previous = result if has_cached_results(call.chain) else None
        self._run(call.chain["plugins"][index]["type"], "DEL", call, _plugin_config(call, index, previous))

    def free_addresses(self, call: Call, index: int) -> None:
        """Run DEL for a plugin's IPAM plugin directly, where the plugin itself cannot get far enough to do so."""
        if program := ipam_of(call.chain["plugins"][index]):
            self._run(program, "DEL", call, _plugin_config(call, index, None))

    def status(self, chain: Json, index: int) -> None:
        """Raises `PluginError` if the plugin at `index` says that it cannot serve an ADD."""
        call = Call(chain=chain)
        self._run(chain["plugins"][index]["type"], "STATUS", call, _plugin_config(call, index, None))

    def collect(self, chain: Json, index: int, valid: Iterable[tuple[str, str]]) -> None:
        """Run GC, in which the plugin frees whatever is not for a `valid` pair of a container ID and an interface."""
        listed = [{"containerID": container, "ifname": name} for container, name in sorted(valid)]
        # The specification once gave the second key by mistake. Without it, a plugin that reads it would free all.
        call, keys = Call(chain=chain), dict.fromkeys(("cni.dev/valid-attachments", "cni.dev/attachments"), listed)
        self._run(chain["plugins"][index]["type"], "GC", call, _plugin_config(call, index, None, keys))

    def _run(self, program: str, command: str, call: Call, config: str) -> str:
        if (path := self.find(program)) is None:
            raise PluginError(program, command, self.missing(program))
        env = {
            "CNI_COMMAND": command,
            "CNI_CONTAINERID": call.container,
            "CNI_NETNS": call.netns,
            "CNI_IFNAME": call.interface,
            "CNI_PATH": ":".join(self._folders),
            "CNI_ARGS": ";".join(f"{key}={value}" for key, value in {"IgnoreUnknown": "1", **call.args}.items()),
        }
        try:
            done = self._host.run([path], input=config, env=env, timeout=self._timeout, check=False)
        except subprocess.TimeoutExpired:
            said = f"it was killed after {self._timeout:g} s (timeoutSeconds)"
            raise PluginError(program, command, said, answered=False) from None
        except OSError as error:
            raise PluginError(program, command, f"{path} cannot be run: {error.strerror}") from None
        if done.returncode == 0:
            return done.stdout
        reply = _json_object(done.stdout) or {}
        said = "; ".join(str(reply[key]) for key in ("msg", "details") if reply.get(key))
        said = said or done.stdout.strip() or done.stderr.strip() or f"it ended with status {done.returncode}"
        raise PluginError(program, command, said, code=reply.get("code"), answered=done.returncode > 0)

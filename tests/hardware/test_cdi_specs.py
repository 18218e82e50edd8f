import json
import os

import pytest
import yaml

from devlet.hardware import cdi
from devlet.sim.machine import Machine
from devlet.sim.runtime import cdi as runtime
from tests.cdi_specs import KIND, device, spec

GOOD = spec(device("0", "npu0"))
HEAD = f"cdiVersion: 0.5.0\nkind: {KIND}\n"


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path, "/var/lib/kubelet")


def read(machine, files):
    for path, text in files.items():
        machine.write(path, text)
    return cdi.SpecReader(machine.root).read()


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(json.loads(GOOD), indent="\t"),
        yaml.safe_dump(json.loads(GOOD)).replace("\n", "\r\n"),
        "\ufeff" + GOOD.replace("containerEdits", "ContainerEdits").replace('"0.6', '"v0.6'),
        HEAD + "devices:\n- name: 0\n  containerEdits:\n    env:\n    deviceNodes: [{path: /dev/npu0, fileMode: 0666}]",
        HEAD + "containerEdits: &a {deviceNodes: [path: /dev/npu0]}\ndevices: [{name: 0, containerEdits: {<<: *a}}]",
    ],
)
def test_spellings_that_the_runtime_takes(machine, text):
    found = read(machine, {"/etc/cdi/a.yaml": text})
    assert [node.source for node in found.devices[f"{KIND}=0"].edits.device_nodes] == ["/dev/npu0"]


def test_simulated_runtime_takes_vendors_spellings_too(machine):
    edits = "{hooks: [{hookname: poststop, path: /hook}], additionalGIDs: [7]}"
    machine.write(
        "/etc/cdi/a.yaml", f"cdiVersion: v0.7.0\nkind: {KIND}\ndevices: [{{name: 0, containerEdits: {edits}}}]"
    )
    [found] = runtime.resolve(machine, cdi.SPEC_FOLDERS, [f"{KIND}=0"])
    assert (found.hooks[0].hook_name, found.additional_gids) == ("poststop", (7,))


BAD = {
    "empty": "",
    "cut": GOOD[:-9],
    "list": "[]",
    "unknown field": spec(device("0", "npu0"), extra=1),
    "no devices": spec(),
    "no edits": spec(device("0")),
    "name twice": spec(device("0", "a"), device("0", "b")),
    "key twice": GOOD[:-1] + f', "kind": "{KIND}"}}',
    "bad name": spec(device("0\n", "npu0")),
    "old version": spec(device("0", "npu0"), cdiVersion="0.3.0"),
    "new version": spec(device("0", "npu0"), cdiVersion="9.0.0"),
    "large": GOOD + " " * cdi.BYTES_LIMIT,
    "deep": "[" * 1000,
    "aliases": "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
    "binary": "\0\x1b",
}


@pytest.mark.parametrize("case", BAD)
def test_bad_file_is_named_and_hides_no_other(machine, case):
    found = read(machine, {"/etc/cdi/a.json": BAD[case], "/etc/cdi/b.json": spec(device("1", "npu1"))})
    assert (list(found.devices), list(found.problems)) == ([f"{KIND}=1"], ["/etc/cdi/a.json"])


@pytest.mark.parametrize(
    ("files", "winner"),
    [
        (["/etc/cdi/a.json", "/var/run/cdi/a.json"], "/var/run/cdi/a.json"),
        (["/etc/cdi/a.json", "/etc/cdi/b.yaml"], None),
        (["/etc/cdi/a.json", "/etc/cdi/b.json", "/var/run/cdi/a.json"], None),
        (["/etc/cdi/a.json", "/etc/cdi/b.yml", "/etc/cdi/below/c.json"], "/etc/cdi/a.json"),
    ],
)
def test_precedence_and_conflicts_are_the_runtimes(machine, files, winner):
    name = f"{KIND}=0"
    found = read(machine, {path: spec(device("0", env=[f"FROM={path}"])) for path in files})
    resolved = runtime.resolve(machine, cdi.SPEC_FOLDERS, [name])
    if winner:
        assert (found.devices[name].file, next(resolved).env) == (winner, (f"FROM={winner}",))
    else:
        assert (found.devices, list(found.problems)) == ({}, [name])
        with pytest.raises(runtime.Unresolvable):
            next(resolved)


def test_specs_of_allocations_are_left_out_and_a_fifo_is_not_opened(machine):
    os.mkfifo(machine.folder("/etc/cdi") / "pipe.json")
    own = spec(device("0", "npu0"), kind="k8s.a.io/claim")
    found = read(machine, {"/run/cdi/k8s.a.io-claim_1.json": own, "/run/cdi/copy.json": own, "/run/cdi/a.json": GOOD})
    assert (list(found.devices), list(found.problems)) == ([f"{KIND}=0"], ["/etc/cdi/pipe.json"])


def test_folder_with_too_many_specs_is_refused(machine):
    found = read(machine, {f"/etc/cdi/{number}.json": "" for number in range(cdi.FILES_LIMIT + 1)})
    assert list(found.problems) == ["/etc/cdi"]

import os
import re
import stat

import pytest

import devlet
from devlet.config import entry_for
from tests.boards import NAME
from tests.doctor.hosts import CONTAINERD, equip, examine, findings, having, only, start

OLD, NEW, CRIO = "containerd://1.7.27", "containerd://2.1.4~ds2", "cri-o://1.34.1"
CRI, CRI_2 = '[plugins."io.containerd.grpc.v1.cri"]\n', '[plugins."io.containerd.cri.v1.runtime"]\n'
NRI = '[plugins."io.containerd.nri.v1.nri"]\n'
ON, OFF = "enable_cdi = true\n", "enable_cdi = false\n"
V2, V3, IMPORTS = "version = 2\n", "version = 3\n", 'imports = ["conf.d/*.toml", "config.toml"]\n'
DROP_IN, CRIO_DROP_IN = "/etc/containerd/conf.d/9.toml", "/etc/crio/crio.conf.d/10-mine.conf"
SOCKET = "/nri.sock"


def equip_for_hooks(node):
    os.mknod(node.path(SOCKET), stat.S_IFSOCK)
    for program in ("/bin/sh", "/bin/cat", "/usr/bin/sleep"):
        node.machine.write(program, "")


class AttachRunner(devlet.Driver):
    name = NAME

    def discover(self):
        return []

    def attach(self, allocation, sandbox):
        pass


@pytest.mark.parametrize(
    ("runtime", "main", "imported", "place"),
    [
        (OLD, None, None, f"{CRI.strip()} in {CONTAINERD}"),
        (OLD, V2 + CRI + ON, None, None),
        (OLD, "[plugins.cri]\n" + ON, None, None),
        (OLD, CRI + ON, None, f'[plugins."cri"] in {CONTAINERD}'),  # with no version, that section is ignored
        (OLD, V2 + IMPORTS, CRI + ON, None),
        (OLD, V2 + IMPORTS + CRI + ON, CRI + "sandbox_image = 'x'", f"{CRI.strip()} in {DROP_IN}"),
        (NEW, None, None, None),
        (NEW, V2 + CRI + OFF, None, f"{CRI.strip()} in {CONTAINERD}"),
        (NEW, V3 + CRI + OFF, None, None),
        (NEW, V3 + IMPORTS + CRI_2 + OFF, CRI_2 + "enable_selinux = true", f"{CRI_2.strip()} in {CONTAINERD}"),
        (NEW, V3 + IMPORTS + CRI_2 + ON, V3 + CRI_2 + OFF, f"{CRI_2.strip()} in {DROP_IN}"),
    ],
)
async def test_cdi_that_is_off_is_found_with_the_setting_and_its_file(node, runtime, main, imported, place):
    equip(node, runtime=runtime, files={path: text for path, text in [(CONTAINERD, main), (DROP_IN, imported)] if text})
    results = await examine(node)
    if place:
        assert f"enable_cdi = true under {place}" in only(results, "cdi")
    else:
        assert "cdi" in [each.check for each in having(results, "ok")]
    assert findings(await examine(node, api="device-plugin")) == []


async def test_containerd_too_old_for_the_kubelets_cdi_is_found(node):
    equip(node, runtime="containerd://1.6.28")
    assert "1.7.2" in only(await examine(node), "cdi")


async def test_config_is_that_of_the_kubelets_own_runtime(node):
    files = {"/etc/cri.toml": V3 + CRI_2 + OFF, "/etc/docker.toml": 'disabled_plugins = ["cri"]'}
    argv = ["containerd", "--address", "/run/cri.sock", "-c", "/etc/cri.toml"]
    equip(node, "--container-runtime-endpoint=unix:///var/run/cri.sock", argv=argv, files=files)
    start(node, "containerd", "--config=/etc/docker.toml")
    start(node, "containerd")
    start(node, "containerd", "--address=/run/cri.sock", contained=True)
    assert "in /etc/cri.toml" in only(await examine(node), "cdi")


async def test_k3s_config_is_found_though_no_flag_names_it(node):
    path = "/var/lib/rancher/k3s/agent/etc/containerd/config.toml"
    equip(node, argv=["sleep"], files={path: V3 + CRI_2 + OFF})
    start(node, "containerd", parent=start(node, "k3s-server"))
    assert path in only(await examine(node), "cdi")


@pytest.mark.parametrize(
    "text", ["[plugins", "plugins = 3", 'imports = ["gone.toml"]', V3 + CRI_2 + "cdi_spec_dirs = 1"]
)
async def test_config_that_cannot_be_understood_is_not_checked(node, text):
    equip(node, files={CONTAINERD: text})
    results = await examine(node)
    assert findings(results) == []
    assert "config" in next(each.message for each in having(results, "not-checked") if each.check == "cdi")


async def test_config_that_is_newer_than_the_runtime_is_not_trusted(node):
    pid = equip(node, files={CONTAINERD: V3 + CRI_2 + ON, "/proc/stat": "cpu 1\nbtime 1000\n"})
    node.machine.write(f"/proc/{pid}/stat", f"{pid} (containerd) S " + "0 " * 30)
    assert CONTAINERD in having(await examine(node), "not-checked")[0].message
    os.utime(node.path(CONTAINERD), (900, 900))
    assert "cdi" in [each.check for each in having(await examine(node), "ok")]


@pytest.mark.parametrize(
    "runtime",
    [
        {"files": {CONTAINERD: V3 + CRI_2 + 'cdi_spec_dirs = ["/var/cdi"]'}},
        {"runtime": CRIO, "argv": ["crio"], "files": {CRIO_DROP_IN: '[crio.runtime]\ncdi_spec_dirs = ["/var/cdi"]'}},
        {"runtime": CRIO, "argv": ["crio", "--cdi-spec-dirs=/var/cdi"]},
    ],
)
async def test_cdi_folder_that_the_runtime_does_not_read_is_found(node, runtime):
    equip(node, **runtime)
    assert re.search("/var/run/cdi.* /var/cdi .*cdi_spec_dirs", only(await examine(node), "cdi-dir"))
    assert findings(await examine(node, cdi_dir="/var/cdi")) == []


async def test_cdi_folder_is_known_by_where_it_leads(node):
    equip(node)
    node.machine.link("/opt/cdi", "/run/cdi")
    assert findings(await examine(node, cdi_dir="/opt/cdi")) == []


async def test_cdi_folder_that_cannot_be_made_is_found(node):
    equip(node)
    node.machine.write("/etc/cdi")
    assert re.search("/etc/cdi .*writable", only(await examine(node, cdi_dir="/etc/cdi"), "cdi-dir"))


async def test_cdi_folder_that_is_not_the_hosts_is_found(node, tmp_path):
    root = node.path(f"/proc/{equip(node)}") / "root"
    root.unlink()
    root.symlink_to(tmp_path / "real")
    (tmp_path / "real/etc/cdi").mkdir(parents=True)
    node.machine.folder("/etc/cdi")
    assert "/etc/cdi under --host-root" in only(await examine(node, cdi_dir="/etc/cdi"), "cdi-dir")


@pytest.mark.parametrize(
    ("runtime", "fix"),
    [
        ({"runtime": OLD, "files": {CONTAINERD: V2 + CRI + ON}}, "disable = false"),
        ({"runtime": OLD, "files": {CONTAINERD: V2 + CRI + ON + NRI + "disable = false"}}, None),
        ({}, None),
        ({"files": {CONTAINERD: V3 + NRI + "disable = true"}}, "disable = false"),
        ({"files": {CONTAINERD: V3 + 'disabled_plugins = ["io.containerd.nri.v1.nri"]'}}, "disabled_plugins"),
        ({"runtime": CRIO, "argv": ["crio"]}, None),
        ({"runtime": CRIO, "argv": ["crio"], "files": {CRIO_DROP_IN: "crio.nri.enable_nri = false"}}, "enable_nri"),
    ],
)
async def test_nri_that_is_off_is_a_fault_only_for_a_driver_that_needs_it(node, runtime, fix):
    equip(node, **runtime)
    assert findings(await examine(node)) == []
    equip_for_hooks(node)
    results = await examine(node, entry_for(AttachRunner), nri_socket=SOCKET)
    assert [fix in each for each in findings(results)] == [True] * bool(fix)


@pytest.mark.parametrize(
    ("lost", "check", "said"),
    [(SOCKET, "nri", SOCKET), ("/bin/sh", "shell", " /bin/sh,"), ("/bin/cat", "shell", " cat,")],
)
async def test_what_sandbox_hooks_lack_on_the_host_is_named(node, lost, check, said):
    equip(node)
    equip_for_hooks(node)
    node.path(lost).unlink()
    assert said in only(await examine(node, entry_for(AttachRunner), nri_socket=SOCKET), check)

import json
import os
import re
import sys

import pytest
import yaml

from dev import harness

# What the container sees as it starts.
LOOK = "echo $(ls /sys/class/net); " + harness.objects.IDLE
# Does what a pod with NET_ADMIN could, to the interface that has the address $1.
CHANGE_IN_POD = """
for netns in /var/run/netns/*; do
  if nsenter --net=$netns ip -o address 2>/dev/null | grep -qF " $1 "; then
    nsenter --net=$netns ip link set net1 address 02:00:00:00:00:99 mtu 1280 promisc on
  fi
done
"""


def cni_folder(node):
    return re.search('bin_dir = "(.*)"', node.path(f"{node.settings['REALNODE']}/containerd.toml").read_text())[1]


@pytest.mark.gates  # for its containerd
def test_pods_get_the_networks_and_interfaces_that_they_claim(cluster, node, namespace, driver, tmp_path, request):
    parent, spare, unlucky, leases = (name + os.urandom(3).hex() for name in ("parent", "spare", "bad", "/run/leases"))
    for name in (parent, spare, unlucky):
        node.run("sh", "-ec", f"ip link add {name} up type veth peer name x{name}; ip link set x{name} up")
        request.addfinalizer(lambda name=name: node.run("sh", "-c", f"ip link del x{name} || true"))

    def ipam(number):
        return {"type": "host-local", "dataDir": leases, "ranges": [[{"subnet": f"10.77.{number}.0/24"}]]}

    def macvlan(name, number, **more):
        return {"cniVersion": "1.0.0", "name": name, "type": "macvlan", "master": parent, "ipam": ipam(number), **more}

    networks = {
        "red": {"config": macvlan("red", 1), "allow": ["address", "mac"]},
        "blue": {"config": macvlan("blue", 2)},
        "wrong": {"config": macvlan("wrong", 3, mode="sideways")},
    }
    interfaces = {"spare": {"names": [spare, parent, "pods0"], "ipam": ipam(4)}}
    interfaces["unlucky"] = {"names": [unlucky], "ipam": {"type": "host-local"}}
    entry = {"type": "network", "name": driver, "networks": networks, "interfaces": interfaces}
    (tmp_path / "net.yaml").write_text(yaml.safe_dump({"drivers": [{**entry, "cniPath": [cni_folder(node)]}]}))
    agent = cluster.start_agent("--config", tmp_path / "net.yaml")

    def offered(resource):
        devices = cluster.devices(driver).values()
        usable = (each["attributes"] for each in devices if not each.get("taints"))
        return {each["id"]["string"] for each in usable if each["resource"]["string"] == resource}

    def claim(name, *resources, **parameters):
        wanted = [
            harness.request(each, driver, cel=f"device.attributes['{driver}'].resource == '{each}'")
            for each in resources
        ]
        namespace.apply(harness.claim(name, driver, requests=wanted, parameters=parameters))
        return harness.pod(name, claims=[name], script=LOOK)

    def shown(name, count):
        def written():
            devices = namespace.get("ResourceClaim", name)["status"].get("devices", [])
            return devices if sum("networkData" in each for each in devices) == count else None

        devices = namespace.wait_for(f"the status of {name}", written)
        assert all(each["data"]["ips"][0]["address"] == each["networkData"]["ips"][0] for each in devices)
        network = (each["networkData"] for each in devices)
        return {each["interfaceName"]: (*each["ips"], each["hardwareAddress"]) for each in network}

    def inside(pod, name):
        text = namespace.exec(pod, f"ip address show dev {name}")
        return re.search(r"inet (\S+)", text)[1], re.search(r"ether (\S+)", text)[1]

    def settings_of(name):
        [link] = json.loads(node.run("ip", "-j", "link", "show", "dev", name))
        return link["address"], link["mtu"], link.get("ifalias"), "PROMISC" in link["flags"]

    assert offered("spare") == {f"link-{spare}"}
    node.run("ip", "link", "set", spare, "alias", "to the lab")
    before = settings_of(spare)
    namespace.apply(claim("wrong", "wrong"), claim("unlucky", "unlucky"))
    fixed = {"interface": "data", "address": "10.77.1.200/24", "mac": "02:00:00:00:00:07"}
    namespace.run(
        claim("one", "red"), claim("two", "red", **fixed), claim("both", "blue", "red"), claim("nic", "spare")
    )

    expected = {"one": ["net1"], "two": ["data"], "both": ["net1", "net2"], "nic": ["net1"]}
    for pod, names in expected.items():
        assert set(namespace.wait_for("its output", lambda pod=pod: namespace.logs(pod)).split()) >= {"eth0", *names}
        assert shown(pod, len(names)) == {name: inside(pod, name) for name in names}
    assert inside("two", "data") == (fixed["address"], fixed["mac"])
    assert [inside("both", name)[0][:7] for name in ("net1", "net2")] == ["10.77.2", "10.77.1"]
    namespace.exec("one", "ping -c 1 -W 5 10.77.1.200")
    namespace.exec("two", f"ping -c 1 -W 5 {inside('one', 'net1')[0].partition('/')[0]}")
    namespace.wait_for("the plugin's words", lambda: any("sideways" in each for each in namespace.events("wrong")))
    namespace.wait_for("the plugin's words", lambda: any("no IP range" in each for each in namespace.events("unlucky")))

    def on_node():
        return {link["ifname"] for link in json.loads(node.run("ip", "-j", "link"))}

    namespace.delete("wrong", "unlucky")
    assert {spare, unlucky} & on_node() == {unlucky}
    agent.kill()
    agent.start()
    assert offered("spare") == {f"link-{spare}"}

    node.run("ip", "link", "set", parent, "down")
    namespace.wait_for("the fault", lambda: not offered("blue"), timeout=15)  # the rescan would take 30 s
    node.run("sh", "-ec", CHANGE_IN_POD, "sh", inside("nic", "net1")[0])
    assert inside("nic", "net1")[1] == "02:00:00:00:00:99"
    namespace.delete("one", "nic")
    assert settings_of(spare) == before
    node.run("ip", "link", "del", parent)
    namespace.delete("two", "both")
    assert list(node.path(leases).glob("*/10.*")) == []
    assert list(node.path("/run/devlet/network").iterdir()) == []
    assert offered("spare") == {f"link-{spare}"}


@pytest.mark.slow
def test_names_and_altnames_that_clash_neither_stop_a_move_nor_keep_the_pod(
    cluster, node, namespace, driver, config, request
):
    nics = {pod: pod + os.urandom(3).hex() for pod in ("alt", "taken")}
    for name in nics.values():
        node.run("ip", "link", "add", name, "type", "veth", "peer", "name", f"x{name}")
        request.addfinalizer(lambda name=name: node.run("sh", "-c", f"ip link del x{name} || true"))
    # The pod wants this interface to be called "wanted", and its other interface "first".
    altnames = ["wanted", "first", "harmless"]
    for altname in altnames:
        node.run("ip", "link", "property", "add", "dev", nics["alt"], "altname", altname)
    macvlan = {"cniVersion": "1.0.0", "name": "lab", "type": "macvlan", "master": f"x{nics['alt']}", "ipam": {}}
    entry = {
        "type": "network",
        "name": driver,
        "cniPath": [cni_folder(node)],
        "networks": {"lab": {"config": macvlan, "parent": ""}},
        "interfaces": {pod: {"names": [name]} for pod, name in nics.items()},
    }
    node.run("ip", "link", "set", f"x{nics['alt']}", "up")
    cluster.start_agent("--config", config(entry))

    def wanting(resource):
        return harness.request(resource, driver, cel=f"device.attributes['{driver}'].resource == '{resource}'")

    both = harness.claim("alt", driver, requests=[wanting("lab"), wanting("alt")])
    both["spec"]["devices"]["config"] = [
        {"requests": [each], "opaque": {"driver": driver, "parameters": {"interface": name}}}
        for each, name in {"lab": "first", "alt": "wanted"}.items()
    ]
    namespace.apply(both, harness.claim("taken", driver, requests=[wanting("taken")]))
    namespace.run(*(harness.pod(pod, claims=[pod]) for pod in nics))
    assert set(namespace.exec("alt", "ls /sys/class/net").split()) >= {"first", "wanted"}

    def on_node(name):
        return json.loads(node.run("ip", "-j", "link", "show", "dev", name))[0]

    node.run("ip", "link", "add", nics["taken"], "type", "bridge")
    request.addfinalizer(lambda: node.run("ip", "link", "del", nics["taken"]))
    newcomer = on_node(nics["taken"])
    namespace.delete(*nics)

    assert sorted(on_node(nics["alt"])["altnames"]) == sorted(altnames)
    assert on_node(nics["taken"]) == newcomer


# The node's plugins stop at CNI 1.0. This adds STATUS and GC to macvlan with host-local, whose lease files each have
# a container's ID and an interface's name.
MACVLAN_1_1 = """#!{python}
import json, os, pathlib, subprocess, sys
config, command = json.load(sys.stdin), os.environ["CNI_COMMAND"]
folder = pathlib.Path(config["ipam"]["dataDir"], config["name"])
if command == "GC":
    valid = [[each["containerID"], each["ifname"]] for each in config["cni.dev/valid-attachments"]]
    for lease in [each for each in folder.glob("10.*") if each.read_text().split() not in valid]:
        lease.unlink()
elif command == "STATUS" and (folder / "down").exists():
    print(json.dumps(dict(code=50, msg="it is down")))
    sys.exit(1)
elif command != "STATUS":
    config.get("prevResult", config)["cniVersion"] = config["cniVersion"] = "1.0.0"
    sys.exit(subprocess.run("{folder}/macvlan", input=json.dumps(config).encode()).returncode)
"""


@pytest.mark.slow
def test_gc_frees_only_a_stale_address_and_status_withdraws_the_network(
    cluster, node, namespace, driver, config, tmp_path, request
):
    parent = f"parent{os.urandom(3).hex()}"
    node.run("sh", "-ec", f"ip link add {parent} up type veth peer name x{parent}; ip link set x{parent} up")
    request.addfinalizer(lambda: node.run("ip", "link", "del", parent))
    (tmp_path / "newer").write_text(MACVLAN_1_1.format(python=sys.executable, folder=cni_folder(node)))
    (tmp_path / "newer").chmod(0o755)
    ipam = {"type": "host-local", "dataDir": str(tmp_path), "ranges": [[{"subnet": "10.78.0.0/24"}]]}
    network = {"config": {"cniVersion": "1.1.0", "name": "lab", "type": "newer", "master": parent, "ipam": ipam}}
    entry = {
        "type": "network",
        "name": driver,
        "networks": {"lab": network},
        "cniPath": [str(tmp_path), cni_folder(node)],
    }
    agent = cluster.start_agent("--config", config(entry))
    namespace.apply(harness.claim("lab", driver))
    namespace.run(harness.pod("user", claims=["lab"]))
    [held] = (tmp_path / "lab").glob("10.*")

    def offered():
        return [name for name, each in cluster.devices(driver).items() if not each.get("taints")]

    agent.kill()
    (stale := tmp_path / "lab/10.78.0.99").write_text("gone\r\nnet1")
    (tmp_path / "lab/down").touch()
    agent.start()

    namespace.wait_for("GC and the withdrawal", lambda: not stale.exists() and not offered())
    assert held.exists()
    assert f" {held.name}/" in namespace.exec("user", "ip address show net1")
    (tmp_path / "lab/down").unlink()
    namespace.wait_for("the network's return", offered)
    namespace.delete("user")
    assert not held.exists()

"""Real controllers and members, around an API server in memory and a stand-in for DaemonSets and kubelets."""

import asyncio
import ipaddress
import itertools

from devlet.drivers.computedomain.controller import Controller
from devlet.drivers.computedomain.daemon import DaemonIdentity, Member
from devlet.drivers.computedomain.folder import DomainFolder
from devlet.drivers.computedomain.names import DOMAIN, MEMBER, Domain, Names, nodes_of
from devlet.platform.tasks import cancel
from devlet.sim.waiting import Tasks
from tests.drivers.computedomain.memory import HOME, Kube, Store, now

NAME = "domain.example.com"
NAMES = Names(NAME)
TEMPLATE = "ResourceClaimTemplate"


class StandInFabric:
    """Like the mesh, it is unready for a moment after each change of peers."""

    def __init__(self, changed, seconds):
        self._changed, self._seconds = changed, seconds
        self._unsettled = asyncio.Event()

    def update_nodes(self, nodes, expected, changed):
        if changed:
            self._unsettled.set()

    def waiting_for(self):
        return "it is connecting" if self._unsettled.is_set() else None

    async def run(self):
        while await self._unsettled.wait():
            await asyncio.sleep(self._seconds)
            self._unsettled.clear()
            self._changed()


class Cluster(Store):
    def __init__(self, folder, *, latency=0, connect_seconds=0.005):
        super().__init__()
        self.tasks, self.clients, self.daemons = Tasks(), [], {}
        self.folder_of = lambda uid, node: folder / node / uid
        self.fabric_of = lambda member, domain, who: StandInFabric(member.changed, connect_seconds)
        self.addresses = (str(ipaddress.ip_address("192.0.2.0") + number) for number in itertools.count(1))
        self._latency = latency
        pod = {"spec": {"containers": [{"name": "daemon", "image": "devlet"}]}}
        self.add("PodTemplate", NAMES.program("daemon"), HOME, template=pod)

    def add(self, kind, name, namespace=None, metadata=(), **body):
        metadata = {"name": name, "namespace": namespace, **dict(metadata)}
        return self.create({"apiVersion": "v1", "kind": kind, "metadata": metadata, **body})

    def client(self, **options):
        self.clients.append(kube := Kube(self, latency=self._latency, **options))
        return kube

    def start_controller(self, kube=None):
        return self.tasks.start(Controller(NAMES, kube or self.client(), None).run())

    def add_domain(self, name="job", nodes=0, namespace="default", template=None, mode="Single"):
        channel = {"resourceClaimTemplate": {"name": template or name}, "allocationMode": mode}
        return Domain.of(self.add(DOMAIN, name, namespace, spec={"numNodes": nodes, "channel": channel}))

    def found(self, domain):
        return self.objects[DOMAIN].get((domain.namespace, domain.name))

    def status(self, domain):
        return self.found(domain).get("status", {})

    def message(self, domain):
        return self.status(domain).get("conditions", [{}])[0].get("message", "")

    def is_ready(self, domain, count):
        return (self.status(domain).get("status"), self.status(domain).get("readyNodes")) == ("Ready", count)

    def column(self, domain, field):
        return {node["name"]: node.get(field) for node in nodes_of(self.found(domain))}

    def node(self, name):
        return self.objects["Node"].get((None, name)) or self.add("Node", name, metadata={"labels": {}})

    def label(self, domain, *nodes, value="true"):
        """What their agents would do."""
        for name in nodes:
            labels = {NAMES.node_label(domain.uid): value, NAMES.member_label: "true"}
            self.edit(self.node(name), metadata={"labels": labels})

    def add_workload(self, domain, name, node, address, scheduled=None):
        spec = {"nodeName": node, "resourceClaims": [{"resourceClaimTemplateName": domain.name}]}
        status = {"podIP": address, "conditions": [{"type": "PodScheduled", "lastTransitionTime": scheduled or now()}]}
        return self.add("Pod", name, domain.namespace, spec=spec, status=status)

    def listed(self, domain, node, file):
        path = self.folder_of(domain.uid, node) / "public" / file
        return path.read_text().splitlines() if path.exists() else None

    def leftovers(self):
        kinds = (DOMAIN, MEMBER, TEMPLATE, "DaemonSet", "Secret", "Pod")
        return sorted(kind for kind in kinds for _ in self.all(kind))

    def start_daemon(self, domain, node):
        uid, address = domain.uid, next(self.addresses)
        metadata = {"labels": {NAMES.domain_label: uid}}
        pod = self.add("Pod", f"{uid}-{node}", HOME, metadata, spec={"nodeName": node}, status={"podIP": address})
        who, folder = DaemonIdentity(node, address, "", pod["metadata"]["uid"]), DomainFolder(self.folder_of(uid, node))
        folder.make()
        member = Member(NAMES, self.client(), domain, who, folder)
        self.daemons[domain, node] = pod, self.tasks.start(member.run([self.fabric_of(member, domain, who)]))

    async def end_daemon(self, domain, node):
        pod, task = self.daemons[domain, node]
        await cancel([task])
        self.delete(pod)
        del self.daemons[domain, node]
        self.notify("DaemonSet")

    async def run_daemon_sets(self):
        changed = asyncio.Event()
        for kind in ("DaemonSet", "Node"):
            self.listeners[kind].add(changed)
        while True:
            changed.clear()
            wanted = set()
            for found in self.all("DaemonSet"):
                namespace, name = found["metadata"]["annotations"][f"{NAME}/domain-name"].split("/")
                domain = Domain(namespace, name, found["metadata"]["labels"][NAMES.domain_label])
                [label] = found["spec"]["template"]["spec"]["nodeSelector"]
                wanted |= {(domain, node["metadata"]["name"]) for node in self.all("Node", labels=label)}
            for key in self.daemons.keys() - wanted:
                await self.end_daemon(*key)
            for key in wanted - self.daemons.keys():
                self.start_daemon(*key)
            await changed.wait()

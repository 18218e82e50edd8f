from tests.vm.adapters import ANSWER_OR_HANG, SERIALS, exchange, pods_with_adapters


def test_each_restarted_container_has_its_own_adapter_after_both_swap_ports_and_ttys(cluster, guest, namespace):
    with pods_with_adapters(cluster, guest, namespace) as adapters:
        for adapter in adapters.values():
            adapter.unplug()
        for pod, serial in SERIALS.items():
            namespace.wait_for(
                f"pod {pod} to say which device is missing",
                lambda pod=pod, said=f"device usb-0403-{serial} is unusable": said in str(namespace.events(pod)),
            )

        assert [adapters["claim"].plug(port=2), adapters["limit"].plug(port=1)] == ["ttyUSB0", "ttyUSB1"]

        for pod, adapter in adapters.items():
            exchange(namespace, adapter, pod)
            namespace.wait_for("the restart to show", lambda pod=pod: namespace.container(pod)["restartCount"])
            assert {line.split()[0] for line in adapter.received().decode().splitlines() if " got " in line} == {pod}


def test_container_that_runs_on_with_a_dead_node_is_restarted_when_its_adapter_is_back(cluster, guest, namespace):
    with pods_with_adapters(cluster, guest, namespace, script=ANSWER_OR_HANG) as adapters:
        for number, (pod, port) in enumerate({"limit": 2, "claim": 1}.items()):
            assert namespace.container(pod)["restartCount"] == 0
            adapters[pod].unplug()
            # The container has the old tty open, so the kernel cannot use its name again.
            assert adapters[pod].plug(port=port) != f"ttyUSB{number}"

            namespace.wait_event(pod, "ContainerRestarted")
            exchange(namespace, adapters[pod], pod)
            namespace.wait_for("the restart to show", lambda pod=pod: namespace.container(pod)["restartCount"])

        assert [namespace.container(pod)["restartCount"] for pod in adapters] == [1, 1]

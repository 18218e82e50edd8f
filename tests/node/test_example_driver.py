import re
from pathlib import Path

import pytest
import yaml

from dev import harness

EXAMPLES = Path(__file__).parents[2] / "examples"
DICE = f"{EXAMPLES / 'dice.py'}:Dice"


def example_objects():
    objects = list(yaml.safe_load_all((EXAMPLES / "dice-pods.yaml").read_text()))
    for each in objects:
        for container in each["spec"].get("containers", []):
            container["image"] = harness.IMAGE
    return objects


@pytest.mark.matrix
def test_short_driver_serves_a_limit_and_a_claim_and_releases_the_claim(cluster, namespace, cdi_files):
    assert len((EXAMPLES / "dice.py").read_text().splitlines()) < 25
    agent = cluster.start_agent(DICE)
    cluster.wait_allocatable("dice.example.com/wood", 1)

    namespace.apply(*example_objects())

    for pod, die, sides in [("by-limit", "brown-die", 6), ("by-claim", "red-die", 20)]:
        namespace.wait_phase(pod, "Running")
        printed = namespace.wait_for(f"{pod} to roll", lambda pod=pod: namespace.logs(pod))
        assert re.fullmatch(rf"{die} has {sides} sides and shows \d+\n", printed)
        assert namespace.exec(pod, "stat -c '%F %t:%T' /dev/die") == "character special file 1:9"
        assert namespace.exec(pod, "head -c 64 /dev/die | wc -c") == "64"
    assert len(cdi_files("red-d20")) == 1
    assert "back in the cup" not in agent.log

    namespace.delete("by-claim")

    assert re.findall(r"\S+(?= is back in the cup)", agent.log) == ["red-die"]
    assert cdi_files("red-d20") == []
    assert namespace.exec("by-limit", "head -c 64 /dev/die | wc -c") == "64"


@pytest.mark.matrix
@pytest.mark.slow
def test_wrong_parameter_is_shown_on_the_pod_by_field_name(cluster, namespace, driver, config, cdi_files):
    cluster.start_agent("--config", config({"type": DICE, "name": driver}))
    mistakes = {"value": ({"sides": 7}, "sides"), "key": ({"faces": 6}, "faces")}

    for name, (parameters, _) in mistakes.items():
        namespace.apply(harness.claim(name, driver, parameters=parameters), harness.pod(name, claims=[name]))

    for name, (_, field) in mistakes.items():
        assert field in namespace.wait_event(name, "FailedPrepareDynamicResources")
        assert namespace.get("Pod", name)["status"]["phase"] == "Pending"
        assert cdi_files(name) == []
    # The refusals fail those claims alone.
    namespace.apply(harness.claim("good", driver, parameters={"sides": 12}))
    namespace.run(harness.pod("good", claims=["good"]))
    assert namespace.env("good")["DIE_SIDES"] == "12"

"""Each rule is failed by a plugin with one flaw, and passed by sound ones."""

import dataclasses
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from devlet.checker import rules
from devlet.checker.node import Settings
from devlet.checker.session import check

HERE = Path(__file__).parent
pytestmark = pytest.mark.usefixtures("namespaces")

# The rule, the plugin's arguments or a class of drivers.py, and a part of what the rule must say.
FLAWS = [
    ("starts", "silent", "neither called Register"),
    ("starts", "exits", "exited with status 1"),
    ("starts", "Blind", "no bus"),
    ("valid-names", "dp bad-name", "'toy' is not DOMAIN/NAME"),
    ("registers", "dra unknown-version", "the kubelet refused it"),
    ("get-info-in-time", "dra slow-info", "limit of 1 s"),
    ("serves-advertised-version", "dra other-service", "calls v1.DRAPlugin"),
    ("valid-slices", "dra capitals", "'TOY-0'"),
    ("valid-slices", "dra garbled-slice", "malformed"),
    ("complete-pools", "dra short-pool", "pool node-1"),
    ("slices-return-after-wipe", "dra publishes-once", "still missing"),
    ("lists-devices", "dp no-list forks shouts", "no readable list"),
    ("lists-devices", "dp garbled-list", "no readable list"),
    ("lists-devices", "dp huge-list", "over 4 MiB"),
    ("valid-list", "dp twins", "more than once"),
    ("list-stays-open", "dp ends-list", "ended ListAndWatch"),
    ("valid-preference", "dp prefers-stranger", "toy-9"),
    ("allocate-succeeds", "dp allocate-fails", "cannot give toy-0"),
    ("allocate-succeeds", "dp allocate-hangs", "no answer"),
    ("allocate-succeeds", "dp allocate-exits forks", "exited with status 3"),
    ("pre-start-succeeds", "dp starts-once", "started already"),
    ("valid-allocation", "dp missing-path", "/no/such/toy"),
    ("allocate-repeats", "dp allocates-once", "cannot give"),
    ("refuses-unknown-id", "dp any-id", "never listed"),
    ("allocation-survives-reboot", "dp late-cdi", "unresolvable CDI"),
    ("answers-in-time", "dra prepare-hangs", "no answer"),
    ("answers-in-time", "dra garbled-answer", "could not be understood"),
    ("answers-every-claim", "dra first-claim-only", "two claims"),
    ("unknown-unprepare-succeeds", "dra memory-only", "cannot unprepare"),
    ("prepare-succeeds", "dra refuses", "busy"),
    ("prepare-succeeds", "Buggy", "no_such_field"),
    ("prepare-succeeds", "Stuck", "FailedPrepareDynamicResources"),
    ("unprepare-succeeds", "dra keeps-claims", "cannot unprepare"),
    ("valid-prepare-answer", "dra wrong-request", "['wrong']"),
    ("valid-cdi", "dra old-cdi", "at least 0.5.0"),
    ("unprepare-removes-cdi", "dra leaks-cdi", "left behind"),
    ("prepare-repeats", "dra prepares-once", "busy"),
    ("refuses-replaced-claim", "dra ignores-uid", "another UID"),
    ("refuses-unknown-device", "dra any-device", "never published"),
    ("ignores-other-drivers", "dra greedy", "another driver"),
    ("health-is-resent", "dra health-once", "sent once"),
    ("unprepare-after-crash", "dra memory-only", "cannot unprepare"),
    ("cdi-back-after-reboot", "dra trusts-record", "unresolvable CDI"),
    ("prepare-hook-repeats", "MakesFolder", "FileExistsError"),
    ("release-hook-repeats", "RemovesFolder", "a second time"),
    ("release-hook-without-prepare", "RemovesFolder", "FileNotFoundError"),
    ("stable-ids", "Restless", "was gone"),
    ("idles-quietly", "dp chatters", "a second"),
    ("registers-over-stale-socket", "dp trips-on-socket", "exited with status 1"),
    ("registers-after-kubelet-restart", "dp registers-once", "had not registered again"),
    ("stops-on-sigterm", "dp deaf forks", "still running"),
    ("cleans-up-on-sigterm", "dra litters", "toy-reg.sock"),
]
# Only a rule that is failed by waiting gets a short limit, so that a crowded machine fails no other.
WAITED_OUT = {"silent", "short-pool", "publishes-once", "no-list", "garbled-list", "allocate-hangs", "late-cdi"}
WAITED_OUT |= {"prepare-hangs", "leaks-cdi", "health-once", "registers-once", "deaf"}


def toy(*arguments, **settings):
    return Settings(command=[sys.executable, str(HERE / "plugin.py"), *arguments], timeout=30, **settings)


def outcomes(verdicts, outcome):
    return {verdict.rule: verdict.saw for verdict in verdicts if verdict.outcome == outcome}


def test_every_rule_has_a_flaw_and_a_row_in_the_manual():
    assert {rule for rule, _, _ in FLAWS} == rules.RULES.keys()
    manual = (HERE.parents[1] / "docs/check.md").read_text()
    assert [name for name in rules.RULES if f"| `{name}` |" not in manual] == []


@pytest.mark.parametrize(("name", "flaw", "saw"), FLAWS, ids=[f"{name}:{flaw}" for name, flaw, _ in FLAWS])
async def test_flaw_fails_its_rule_and_leaves_no_process(name, flaw, saw):
    mark, chosen = uuid.uuid4().hex, rules.choose([name])
    settings = toy(*flaw.split(), mark, parameters={} if "refuses" in flaw else None)
    if flaw[0].isupper():
        settings = Settings(driver=f"{HERE}/drivers.py:{flaw}", timeout=30)
    if WAITED_OUT & set(flaw.split()):
        chosen[-1] = dataclasses.replace(chosen[-1], timeout_factor=0.02)
    if flaw == "Stuck":  # the hook must have time to begin
        chosen[-1] = dataclasses.replace(chosen[-1], timeout_factor=0.15)

    verdicts = await check(settings, chosen)

    assert outcomes(verdicts, "failed").keys() == {name}, verdicts
    assert saw in verdicts[-1].saw
    assert subprocess.run(["pgrep", "-f", mark], capture_output=True).stdout == b""


async def test_flood_is_cut_short():
    verdicts = await check(toy("dp", "floods"), rules.choose(["idles-quietly"]))
    [saw] = outcomes(verdicts, "failed").values()
    assert "flooded" in saw or "a second" in saw


async def test_sound_plugin_passes_all_but_the_rules_for_devlet_drivers():
    verdicts = await check(toy(), rules.choose())
    assert outcomes(verdicts, "failed") == {}
    assert outcomes(verdicts, "not-applicable").keys() == {rule.name for rule in rules.hooks.RULES}


@pytest.mark.parametrize("way", ["by-watcher", "exits-with-kubelet"])
async def test_other_ways_to_register_pass(way):
    verdicts = await check(toy("dp", way), rules.choose(["valid-allocation", "registers-after-kubelet-restart"]))
    assert {verdict.outcome for verdict in verdicts} == {"passed"}, verdicts


async def test_killed_plugin_is_not_started_again_within_the_second():
    verdicts = await check(toy("dp", "starts-once-a-second"), rules.choose(["registers-over-stale-socket"]))
    assert {verdict.outcome for verdict in verdicts} == {"passed"}, verdicts


async def test_plugin_may_refuse_a_claim_without_parameters():
    verdicts = await check(toy("dra", "refuses"), rules.choose(["unprepare-succeeds"]))
    reason = "it refuses a claim with no --parameters: busy"
    assert outcomes(verdicts, "not-applicable") == {"prepare-succeeds": reason, "unprepare-succeeds": reason}


@pytest.mark.timeout(300)
async def test_built_in_drivers_pass(tmp_path):
    (tmp_path / "bridge").touch(0o755)
    (tmp_path / "devlet.yaml").write_text(f"""
drivers:
  - {{type: mock, name: mock.example.com, resources: {{gpu: {{count: 2}}}}}}
  - {{type: host, name: host.example.com, resources: {{zero: {{path: /dev/zero}}}}}}
  - {{type: volumes, name: volumes.example.com, directory: {tmp_path}}}
  - {{type: compute-domain, name: domains.example.com}}
  - type: network
    name: net.example.com
    cniPath: [{tmp_path}]
    networks: {{lan: {{config: {{cniVersion: 1.0.0, name: lan, plugins: [{{type: bridge}}]}}}}}}
""")
    verdicts = await check(Settings(config=str(tmp_path / "devlet.yaml"), timeout=30), rules.choose())

    assert {verdict.outcome for verdict in verdicts} == {"passed"}, outcomes(verdicts, "failed")
    prepared = outcomes(verdicts, "passed")["prepare-succeeds"]
    assert prepared.count("prepared ") == 3
    assert "domains.example.com: it refuses a claim with no --parameters" in prepared
    assert "volumes.example.com: it publishes no device" in prepared

"""promtool on the alert rules and the dashboard's queries. It needs no cluster, only the harness's installer."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from dev import harness

MONITORING = Path(__file__).parents[2] / "deploy"


@pytest.fixture(scope="module")
def promtool():
    try:
        program = harness.tool("prometheus", debian=True) / "promtool"
    except harness.Unavailable as lack:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(lack))

    def run(*arguments):
        done = subprocess.run([program, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def test_each_alert_fires_on_its_trouble_and_none_on_a_sound_agent(promtool, tmp_path):
    troubles = {
        "DevletNotReady": ("devlet_ready", "0x30", "1x30"),
        "DevletDeviceOutOfService": ('devlet_devices{state="out-of-service"}', "1x30", "0x30"),
        "DevletDeviceWithheld": ("devlet_withheld_devices", "1x30", "1 1 0x28"),
        "DevletDeviceFaulty": ('devlet_devices{state="faulty"}', "1x30", "0x30"),
        "DevletCallsFailing": ('devlet_calls_total{method="Allocate",result="error"}', "0+1x30", "0 1x29"),
        "DevletDiscoveryFailing": ('devlet_hook_failures_total{hook="discover"}', "0+1x30", "0 1x29"),
        "DevletConfigNotApplied": ("devlet_config_applied", "0x30", "1x30"),
    }
    [group] = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == set(troubles)

    def case(alert, series, values, fires):
        firing = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'
        check = {"expr": firing, "eval_time": "25m", "exp_samples": [{"labels": "{}", "value": 1}] * fires}
        return {"interval": "1m", "input_series": [{"series": series, "values": values}], "promql_expr_test": [check]}

    cases = [
        case(alert, series, values, values is bad)
        for alert, (series, bad, sound) in troubles.items()
        for values in (bad, sound)
    ]
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": cases}))
    promtool("check", "rules", MONITORING / "alerts.yaml")
    promtool("test", "rules", tmp_path / "test.yaml")


def test_dashboards_queries_are_valid(promtool, tmp_path):
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    rules = [{"record": f"panel{panel['id']}", "expr": each["expr"]} for panel in panels for each in panel["targets"]]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yaml")

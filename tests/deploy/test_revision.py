import pytest

from devlet.model.errors import ConfigError


def files_in_template(printed):
    annotations = printed.one("DaemonSet")["spec"]["template"]["metadata"].get("annotations", {})
    sources = printed.pod["volumes"][0].get("projected", {}).get("sources", [])
    items = [item for source in sources for item in source.get("downwardAPI", {}).get("items", [])]
    return {item["path"]: annotations[item["fieldRef"]["fieldPath"].split("'")[1]] for item in items}


def test_drivers_code_is_in_the_pod_template_and_the_config_is_not(manifests, driver, tmp_path):
    config = f"drivers: [{{type: '{driver()}'}}]"
    before = manifests(config=config)
    assert files_in_template(before) == {"cards.py": (tmp_path / "cards.py").read_text()}
    assert manifests(config=f"{config}  # edited").one("DaemonSet") == before.one("DaemonSet")

    driver(head="# edited")
    assert manifests(config=config).env["DEVLET_REVISION"] != before.env["DEVLET_REVISION"]


def test_rolling_config_is_in_the_pod_template_and_not_read_from_the_configmap(manifests, mock):
    printed = manifests("--rolling-config", config=mock)
    assert files_in_template(printed) == {"devlet.yaml": mock}
    assert "configMap" not in str(printed.pod)
    assert manifests("--rolling-config", config=f"{mock}# x").env["DEVLET_REVISION"] != printed.env["DEVLET_REVISION"]


@pytest.mark.parametrize(("head", "cause"), [("#" * 2**17, "128 KiB"), ("# \x7f", "x7f")], ids=["size", "character"])
def test_code_that_no_pod_template_can_hold_stays_in_the_configmap(manifests, driver, head, cause):
    printed = manifests(driver(head=head))
    assert printed.pod["volumes"][0]["configMap"] == {"name": "devlet"}
    assert cause in printed.notes
    with pytest.raises(ConfigError, match=f"--rolling-config.*{cause}"):
        manifests("--rolling-config", driver(head=head))

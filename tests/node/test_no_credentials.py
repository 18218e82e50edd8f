from dev import harness


def test_both_apis_without_credentials_serves_limits_and_says_why_not_claims(
    cluster, namespace, driver, mock_config, tmp_path
):
    nothing = {"KUBECONFIG": None, "KUBERNETES_SERVICE_HOST": None, "HOME": str(tmp_path)}
    agent = cluster.start_agent("--config", mock_config, "--api", "both", env=nothing)
    cluster.wait_allocatable(f"{driver}/card", 2)

    namespace.run(harness.pod("by-limit", limits={f"{driver}/card": 2}))

    assert namespace.env("by-limit")["MOCK_CARD"] == "card-0,card-1"
    assert namespace.exec("by-limit", "cat /dev/mock/*; ls /dev/mock").split() == ["card-0", "card-1"]
    assert cluster.slices(driver) == []
    assert [line for line in agent.log.splitlines() if "DRA" in line and "credentials" in line]
    assert "Traceback" not in agent.log

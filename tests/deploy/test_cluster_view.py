def test_only_the_flag_grants_the_lease_and_its_policy_comes_first(manifests, mock):
    off, on = (manifests("--api=device-plugin", *flags, config=mock) for flags in ([], ["--cluster-view"]))

    assert "leases" not in off.text
    assert "DEVLET_REPORT_TO" not in off.env

    assert on.env["DEVLET_REPORT_TO"] == "devlet-system/devlet"
    assert on.pod["automountServiceAccountToken"]
    assert on.rights == off.rights | {("get", "nodes"), ("create", "events")}
    [role] = (each for each in on.all("Role") if each["rules"][0]["resources"] == ["leases"])
    [policy] = (each for each in on.all("ValidatingAdmissionPolicy") if each["metadata"]["name"].endswith(".reports"))
    assert on.objects.index(policy) < on.objects.index(role)

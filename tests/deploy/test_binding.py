def test_only_a_dra_driver_that_prepares_before_binding_may_watch_claims(manifests, driver):
    plain = manifests(driver(body="prepare_before_binding = False")).rights
    config = "drivers: [{type: mock, name: a.example.com, resources: {a: {count: 1}}, prepareBeforeBinding: true}]"

    assert manifests(config=config).rights - plain == {("watch", "resourceclaims")}
    assert manifests("--api=device-plugin", config=config).rights == set()


def test_class_can_ask_too(manifests, driver):
    assert ("watch", "resourceclaims") in manifests(driver(body="prepare_before_binding = True")).rights

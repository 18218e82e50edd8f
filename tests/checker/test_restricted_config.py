import pytest

from devlet.checker import rules
from devlet.checker.node import Settings
from devlet.checker.session import check


@pytest.mark.usefixtures("namespaces")
async def test_resource_that_is_kept_for_other_namespaces_is_checked_all_the_same(tmp_path):
    config = tmp_path / "devlet.yaml"
    config.write_text("drivers: [{type: mock, name: a.io, resources: {gpu: }, allowedNamespaces: {gpu: [home]}}]")

    verdicts = await check(Settings(config=str(config), timeout=30), rules.choose(["prepare-succeeds"]))

    assert {verdict.outcome for verdict in verdicts} == {"passed"}

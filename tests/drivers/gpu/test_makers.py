import threading

import pytest

from dev.harness.fake_gpus import FakeGpus
from devlet.drivers.gpu.amd import Amd
from devlet.drivers.gpu.settings import Rule
from tests.drivers.gpu.trees import devices_of, driver_on, skipped_by


@pytest.fixture
def cards(tmp_path):
    tree = FakeGpus(tmp_path)
    return tree.amd(), tree.intel()


def test_code_is_loaded_only_for_a_maker_that_is_present_and_that_a_rule_can_match(tmp_path, cards):
    tree = FakeGpus(tmp_path / "passthrough")
    tree.bind(tree.function("10de", "2330", "030200"), "vfio-pci")
    tree.function("10de", "22a3", "068000")
    for root, rules, loaded in [
        (tmp_path, None, {"amd", "intel"}),
        (tmp_path, {"a": Rule(vendor="amd")}, {"amd"}),
        (tree.root, None, set()),
    ]:
        devices_of(driver := driver_on(root, rules))
        assert driver.makers.loaded.keys() == loaded


def test_maker_that_raises_has_faulty_gpus_until_it_works_again(tmp_path, cards, monkeypatch):
    (amd, intel), driver = cards, driver_on(tmp_path)
    devices_of(driver)
    with monkeypatch.context() as patch:
        patch.setattr(Amd, "discover", lambda _: 1 / 0)
        devices = devices_of(driver)
        assert "ZeroDivisionError" in devices[amd].fault
        assert "ZeroDivisionError" in skipped_by(driver)["amd"]
        assert devices[intel].fault is None
    while_failing = driver.rescan_seconds
    assert devices_of(driver)[amd].fault is None
    assert while_failing < driver.rescan_seconds


def test_maker_that_hangs_is_called_once_and_announces_its_answer(tmp_path, cards, monkeypatch):
    (amd, intel), driver, discover = cards, driver_on(tmp_path), Amd.discover
    calls, answer, changed = [], threading.Event(), threading.Event()
    devices_of(driver)

    def hang(maker):
        calls.append(1)
        answer.wait()
        return discover(maker)

    monkeypatch.setattr(Amd, "discover", hang)
    driver.changed, driver.answer_seconds = changed.set, 0.5
    try:
        assert devices_of(driver)[amd].fault
        driver.answer_seconds = 60  # A maker that is known to hang is not waited for again.
        devices = devices_of(driver)
        assert devices[amd].fault
        assert devices[intel].fault is None
    finally:
        answer.set()
    assert changed.wait(60)
    changed.clear()
    assert devices_of(driver)[amd].fault is None
    assert len(calls) == 1
    assert changed.is_set()  # The answer is older than the agent's second question.

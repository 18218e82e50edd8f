from dataclasses import dataclass, make_dataclass

import pytest

import devlet
from devlet.agent.per_driver.instance import make_driver
from devlet.config import entry_for
from devlet.model.errors import ConfigError


@dataclass
class Settings:
    firmware: str = ""


class Board(devlet.Driver):
    name = "board.example.com"
    settings: Settings
    evict_after_seconds = 60

    def discover(self):
        return []


def attributes(**keys):
    driver = make_driver(entry_for(Board, **keys), host=None)
    return driver.share_policy, driver.evict_after_seconds, driver.metadata_file, driver.settings.firmware


def test_keys_go_over_the_class():
    assert attributes() == ("spread", 60, False, "")
    assert attributes(sharePolicy="pack", evictAfterSeconds=0, metadataFile=True, firmware="x") == (
        "pack",
        0,
        True,
        "x",
    )
    assert attributes(sharePolicy=None, evictAfterSeconds=None) == ("spread", None, False, "")


@pytest.mark.parametrize(
    "name", ["type", "domain", "metadata_file", "extended_resources", "allowed_namespaces", "sharePolicy"]
)
def test_driver_whose_setting_has_the_name_of_an_entry_key_is_refused(name):
    clashing = type("Clashing", (Board,), {"__annotations__": {"settings": make_dataclass("S", [(name, str, "")])}})

    with pytest.raises(ConfigError, match=f"setting .(?i:{name.replace('_', '_?')})."):
        entry_for(clashing)


def test_what_a_driver_computes_cannot_be_set():
    class Computing(Board):
        share_policy = property(lambda self: "pack")

    with pytest.raises(ConfigError, match=r"Computing .*share_policy.*'sharePolicy'"):
        entry_for(Computing, sharePolicy="spread")

from dataclasses import dataclass

import pytest

import devlet
from devlet.agent.binding import make_driver
from devlet.config import entry_for
from devlet.model.errors import ConfigError


@dataclass
class Settings:
    metadata_file: str = ""


class Older(devlet.Driver):
    name = "older.example.com"
    settings: Settings
    evict_after_seconds = 60

    def discover(self):
        return []


def attributes(**keys):
    driver = make_driver(entry_for(Older, **keys), host=None)
    return driver.share_policy, driver.evict_after_seconds, driver.metadata_file, driver.settings.metadata_file


def test_keys_go_over_the_class_and_a_setting_of_the_same_name_keeps_its_key():
    assert attributes() == ("spread", 60, False, "")
    assert attributes(sharePolicy="pack", evictAfterSeconds=0, metadataFile="/x") == ("pack", 0, False, "/x")
    assert attributes(sharePolicy=None, evictAfterSeconds=None) == ("spread", None, False, "")


def test_what_a_driver_computes_cannot_be_set():
    class Computing(Older):
        share_policy = property(lambda self: "pack")

    with pytest.raises(ConfigError, match="Computing decides share_policy itself; remove 'sharePolicy'"):
        entry_for(Computing, sharePolicy="spread")

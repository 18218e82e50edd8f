import sys
import textwrap

import pytest

from devlet.config import load_config
from devlet.model.errors import ConfigError


def assert_names(message, place, named):
    """The message starts with its place, and has each of the keys, values and limits in `named`."""
    assert message.startswith(f"{place}: "), message
    assert [each for each in named if each not in message.removeprefix(place)] == [], message


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file in a fresh working folder, and forgets afterwards what was imported from there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path.relative_to(tmp_path)

    yield write
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def load(write):
    return lambda content: load_config(write("devlet.yaml", content))


@pytest.fixture
def refusal(load, tmp_path):
    """The message for a config that cannot be loaded, which is always one line with a fix."""

    def refusal(content):
        with pytest.raises(ConfigError) as caught:
            load(content)
        message = str(caught.value).replace(f"{tmp_path}/", "")
        assert message.isprintable()
        assert "; " in message
        return message

    return refusal

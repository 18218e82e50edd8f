import pytest

from devlet.agent.last_good import LastGoodConfig
from devlet.config.source import Source
from devlet.model.errors import ConfigError
from tests.cli.conftest import devlet, start_devlet  # noqa: F401

GOOD = "drivers: [{type: mock, name: a.io, resources: {gpu: {count: 2}}}]"
TYPO = GOOD.replace("count", "cuont")


@pytest.fixture
def file(tmp_path, node):
    node.machine.write("/dev/null", "")
    (tmp_path / "devlet.yaml").write_text(GOOD)
    return tmp_path / "devlet.yaml"


def copies(node):
    folder = node.path("/var/lib/kubelet/plugins/_devlet/configs")
    return [path.read_text() for path in folder.glob("*/*") if not path.suffix]


def events(node):
    return [event["reason"] for event in node.api.events]


async def run_once(node, file):
    await node.start_agent_from(file, installation="a")
    await node.until(lambda: copies(node) == [GOOD])
    await node.stop_agent()


async def test_agent_starts_from_the_last_good_config_and_says_so(node, file, start_devlet):  # noqa: F811
    await run_once(node, file)
    file.write_text(TYPO)

    await start_devlet("run", *node.flags(), "--config", file, "--installation=a")

    await node.until(lambda: len(node.healthy("a.io/gpu")) == 2 and events(node) == ["ConfigRejected"])
    assert "cuont" in node.api.events[0]["message"]
    file.write_text(mended := GOOD.replace("2", "3"))
    await node.until(lambda: copies(node) == [mended] and events(node) == ["ConfigRejected", "ConfigApplied"])


async def test_config_that_loads_but_cannot_be_served_is_replaced_too(node, file):
    await run_once(node, file)
    file.write_text(GOOD.replace("type:", "when: {labels: {a: b}}, type:"))
    running = await node.start_agent_from(file, installation="a", kubeconfig=None)
    assert len(node.healthy("a.io/gpu")) == 2
    assert "when.labels" in await node.until(running.agent.config_problem)


async def test_config_whose_driver_cannot_start_is_not_kept(node, file):
    source = "import devlet\nclass A(devlet.Driver):\n  def discover(self):\n    raise OSError('no bus')\n"
    file.with_name("a.py").write_text(source)
    running = await node.start_agent_from(file, installation="a")
    await node.until(lambda: copies(node) == [GOOD])

    file.write_text("drivers: [{type: 'a.py:A', name: a.io}]")
    await node.until(lambda: "no bus" in str(running.agent.unready()))
    file.write_text(TYPO)
    await node.until(running.agent.config_problem)

    assert copies(node) == [GOOD]


@pytest.mark.parametrize(("installation", "revision"), [(None, ""), ("b", ""), ("a", "2")])
async def test_copy_of_another_installation_or_revision_is_not_used(node, file, installation, revision):
    await run_once(node, file)
    last_good = LastGoodConfig(node.folder, "/var/lib/kubelet", installation, revision)
    with pytest.raises(ConfigError, match="the typo"):
        last_good.in_place_of(Source(config=file), ConfigError("the typo"))


async def test_damaged_copy_gives_the_files_own_error_and_old_copies_are_removed(node, file):
    for revision in range(15):
        last_good = LastGoodConfig(node.folder, "/var/lib/kubelet", "a", str(revision))
        last_good.save(b"{")
    assert len(copies(node)) == 11
    with pytest.raises(ConfigError, match="the typo"):
        last_good.in_place_of(Source(config=file), ConfigError("the typo"))

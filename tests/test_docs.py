"""The manual says what the code does."""

import ast
import dataclasses
import re
import tomllib
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

import devlet
from devlet.cli.app import app
from devlet.config import load_driver
from devlet.sim import Request

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src/devlet"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
COMMANDS = {name: app.get_command(None, name) for name in app.list_commands(None)}
DRIVERS = [
    pytest.param(code, found[1], id=f"{page.stem}-{found[1]}")
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    if (found := re.search(r"class (\w+)\(devlet\.Driver", code)) and page.name not in ("config.md", "hardware.md")
]


@pytest.mark.parametrize(("code", "name"), DRIVERS)
async def test_driver_serves_a_pod_each_way(node, tmp_path, code, name):
    node.path("/dev").mkdir(exist_ok=True)
    for device in ("fuse", "urandom"):
        node.path(f"/dev/{device}").touch()
    (tmp_path / "driver.py").write_text(code)
    entry = load_driver(f"{tmp_path}/driver.py:{name}")
    await node.start_agent(entry)
    resource = next(iter(node.device_plugins.devices))

    pods = [await node.run_pod(limits={resource: 1}), await node.run_pod(claims=[node.claim(Request(entry.name))])]

    for pod in pods:
        assert pod.main.env or pod.main.device_nodes
        await node.delete_pod(pod)


def test_every_public_name_is_in_the_reference():
    words = set(re.findall(r"\w+", " ".join(re.findall("`([^`\n]+)`", (ROOT / "docs/drivers.md").read_text()))))
    for name in devlet.__all__:
        value = getattr(devlet, name)
        members = (
            [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else vars(value)
        )
        assert {name, *(member for member in members if not member.startswith("_"))} - {"text"} <= words


def test_every_command_and_option_is_in_the_reference():
    manual = "".join(page.read_text() for page in PAGES)
    for name, command in COMMANDS.items():
        assert f"`devlet {name}" in manual
        for option in (option for parameter in command.params for option in parameter.opts if option.startswith("--")):
            assert f"`{option}" in manual


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.+)", re.sub("```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_readme_starts_with_make_demo_and_make_test():
    first_block = re.search("```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert [line.partition("#")[0].strip() for line in first_block.splitlines()] == ["make demo", "make test"]


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"](docs/{page.name}) |" not in readme] == []


@pytest.mark.parametrize("name", ["cdi.md", "host.md", "network.md", "volumes.md"])
def test_classes_that_a_page_claims_from_are_in_the_manifests_of_its_config(name, tmp_path):
    text = (ROOT / "docs" / name).read_text()
    (config := tmp_path / "devlet.yaml").write_text(re.search("```yaml\n(.*?)```", text, re.DOTALL)[1])
    printed = CliRunner().invoke(app, ["manifests", "--config", str(config), "--image", "devlet"]).stdout
    made = {each["metadata"]["name"] for each in yaml.safe_load_all(printed) if each["kind"] == "DeviceClass"}
    claimed = set(re.findall(r"(?:deviceClassName: |DeviceClass `)([\w.-]+)", text))
    assert claimed
    assert claimed <= made


def test_status_in_the_migration_guides_pod_looks_under_the_agents_host_root():
    spec = yaml.safe_load(re.search("```yaml\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL)[1])
    [container] = spec["containers"]
    options = COMMANDS["status"].params
    [variable] = (option.envvar for option in options if "--host-root" in option.opts)
    [root] = (each["value"] for each in container["env"] if each["name"] == variable)
    assert f"{root}/var/lib/kubelet/plugins/fuse.squat.ai" in (
        mount["mountPath"] for mount in container["volumeMounts"]
    )


def definitions():
    """The top-level classes, functions and constants of the source, and each method as Class.method."""
    for file in SOURCE.rglob("*.py"):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.Assign):
                yield ast.unparse(node.targets[0])
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                yield f"{node.name}()"
            elif isinstance(node, ast.ClassDef):
                yield node.name
                yield from (f"{node.name}.{member.name}" for member in node.body if hasattr(member, "name"))


def test_files_and_classes_that_the_contributors_pages_name_exist():
    text = (ROOT / "docs/architecture.md").read_text() + (ROOT / "CONTRIBUTING.md").read_text()
    quoted = set(re.findall(r"`([^`\s]+)`", text))
    paths = {word for word in quoted if "/" in word or word.endswith(".py")}
    names = {word for word in quoted - paths if re.match("_?[A-Z]", word) or word.endswith("()")}
    assert paths
    assert names
    assert [path for path in paths if not (ROOT / path).exists() and not (SOURCE / path).exists()] == []
    assert names - set(definitions()) == set()


def test_architecture_lists_the_layers_that_import_linter_enforces():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    [layers] = (contract["layers"] for contract in contracts if contract.get("containers") == ["devlet"])
    rows = re.findall(r"^\| (`\w+/`.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert [re.findall(r"\w+", row) for row in rows] == [layer.split(" | ") for layer in layers]


def test_every_commands_help_has_an_example():
    for name, command in COMMANDS.items():
        assert f"Example: devlet {name}" in command.help

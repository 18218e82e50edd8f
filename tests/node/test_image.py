"""The image that the Containerfile builds, and the two ways in which the manual adds a driver to it."""

import re
import tarfile

import pytest

from dev import harness
from dev.harness.image import CHECKOUT, build_driver_image, build_image, import_archive
from devlet.cli.new import new


def output_of(namespace, image, **container):
    pod = harness.pod("main", containers=[{"name": "main", "image": image, **container}])
    namespace.apply(pod)
    namespace.wait_phase("main", "Succeeded")
    return namespace.logs("main")


def test_entry_point_is_devlet(image, namespace):
    assert "Done in" in output_of(namespace, harness.AGENT_IMAGE, args=["demo"])


def test_re2_loads(image, namespace):
    """Its wheel links to the C++ library, and an agent imports it only for a file of smarter-device-manager."""
    command = ["python", "-B", "-c", "import re2; print(re2.search('b+', 'abbc')[0])"]
    assert output_of(namespace, harness.AGENT_IMAGE, command=command).strip() == "bb"


def test_every_module_that_the_agent_imports_has_bytecode(image, namespace):
    script = """
import os, sys, devlet.cli.app, devlet.cli.run, devlet.agent.agent
modules = [module for module in sys.modules.values() if getattr(module, "__cached__", None)]
print([module.__name__ for module in modules if not os.path.exists(module.__cached__)])
"""
    assert output_of(namespace, harness.AGENT_IMAGE, command=["python", "-B", "-c", script]).strip() == "[]"


def test_layers_are_uncompressed_and_keep_nothing_of_the_build(image):
    names = set()
    with tarfile.open(image, "r:") as archive:
        for member in archive:
            if member.isfile() and member.name.endswith(".tar"):
                with tarfile.open(fileobj=archive.extractfile(member), mode="r:") as layer:
                    names.update(layer.getnames())
    assert any(name.endswith("bin/devlet") for name in names)
    assert [name for name in names if name.startswith(("etc/xdg/pip/", "source", "wheel/", "tmp/"))] == []


@pytest.mark.slow
def test_pip_settings_reach_a_build_whose_storage_is_then_removed(image, tmp_path, monkeypatch):
    (certificate := tmp_path / "ca.pem").write_text("the certificate\n")
    (config := tmp_path / "pip.conf").write_text("[global]\nindex-url = https://config.example.com\nretries = 7\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(config))
    monkeypatch.delenv("PIP_RETRIES", raising=False)
    monkeypatch.setenv("PIP_INDEX_URL", "https://variable.example.com/a%20b")
    monkeypatch.setenv("PIP_CERT", str(certificate))
    (project := tmp_path / "project").mkdir()
    (project / "Containerfile").write_text("""
ARG BASE
FROM $BASE
RUN test "$(pip config --global get global.index-url)" = https://variable.example.com/a%20b
RUN test "$(pip config --global get global.retries)" = 7
RUN read line <"$(pip config --global get global.cert)" && test "$line" = "the certificate"
""")
    (output := tmp_path / "output").mkdir()

    build_driver_image(project, "localhost/settings:test", output / "image.tar", agent_archive=image)

    assert [path.name for path in output.iterdir()] == ["image.tar"]


@pytest.mark.slow
@pytest.mark.parametrize("containerfile", ["new", "manual"])
def test_driver_that_needs_another_package_runs_from_its_own_image(
    containerfile, image, node, namespace, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    new.callback("radio")
    project = tmp_path / "radio"
    settings, driver = project / "pyproject.toml", project / "radio_driver.py"
    settings.write_text(settings.read_text().replace("dependencies = []", 'dependencies = ["iniconfig"]'))
    driver.write_text("import iniconfig\n" + driver.read_text())
    driver_type = "radio"
    if containerfile == "manual":
        [recipe] = re.findall(r"```dockerfile\n(.*?)```", (CHECKOUT / "docs/install.md").read_text(), re.DOTALL)
        (project / "Containerfile").write_text(recipe.replace("registry.example.com/devlet:0.1.0", harness.AGENT_IMAGE))
        driver_type = "radio_driver:RadioDriver"

    name, archive = f"localhost/radio:{containerfile}", tmp_path / "radio.tar"
    build_driver_image(project, name, archive, agent_archive=image)
    import_archive(node, archive)
    archive.unlink()

    script = (
        f"echo 'drivers: [{{type: \"{driver_type}\"}}]' >/tmp/devlet.yaml; devlet devices --config /tmp/devlet.yaml"
    )
    assert "radio.example.com/device: 2" in output_of(namespace, name, command=["sh", "-c", script])


def test_missing_buildah_is_named_with_its_package(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(harness.Unavailable, match="apt-get install buildah"):
        build_image(tmp_path / "agent.tar")

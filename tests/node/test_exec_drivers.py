"""The shell and Go projects of `devlet new`, by their READMEs' commands and on a real kubelet."""

import os
import re
import shlex
import sys

import pytest
import yaml

from dev import harness
from dev.harness.image import build_driver_image, import_archive
from tests import new_projects
from tests.node.conftest import skipped_if_unavailable

pytestmark = pytest.mark.slow
BY_LANGUAGE = pytest.mark.parametrize("language", ["shell", "go"])

# An edit that makes the first prepare stop for good once it has stored its state, and every later one fail before that.
# So the state that release gets can only be from the prepare that was killed.
STOPS = {
    "shell": (
        "{name}.sh",
        {
            "    printf '%s\\n' \"$mode\" >": '    [ ! -e "$DEVLET_DATA/stopped" ] || exit 65\n',
            '    printf \'{"env"': '    : >"$DEVLET_DATA/stopped"; python3 -c "import signal; signal.pause()"\n',
        },
    ),
    "go": (
        "main.go",
        {
            '\t"path/filepath"': '\t"time"\n',
            "\t// Store what": '\tstopped := os.Getenv("DEVLET_DATA") + "/stopped"\n'
            "\tif _, err := os.Stat(stopped); err == nil { return Edits{}, ErrRejected }\n",
            "\treturn Edits{Env": "\tos.WriteFile(stopped, nil, 0o600)\n\ttime.Sleep(time.Hour)\n",
        },
    ),
}


@pytest.fixture
def name(namespace):
    """It gives the project's driver the name that the `driver` fixture has."""
    return namespace.name


@pytest.fixture
def project(language, name, tmp_path, monkeypatch):
    """A new project. One in Go is built, and is on PATH."""
    project = new_projects.write(tmp_path, name, language)
    if language == "go":
        with skipped_if_unavailable():
            monkeypatch.setenv("PATH", f"{project}/bin:{harness.go_folder()}:{os.environ['PATH']}")
        monkeypatch.setenv("GOPROXY", "off")  # It needs only the standard library.
        monkeypatch.setenv("CGO_ENABLED", "0")
        new_projects.run(project, "go build -o bin/ .")
    return project


def stop_in_prepare(project, language):
    name, insertions = STOPS[language]
    source = project / name.format(name=project.name)
    for before, lines in insertions.items():
        assert source.read_text().count(before) == 1
        source.write_text(source.read_text().replace(before, lines + before))
    if language == "go":
        new_projects.run(project, "go build -o bin/ .")


def pod_for(api, cluster, namespace, driver, free=2):
    """A pod that is named after the API, and the mode that it asks for."""
    if api == "limit":
        cluster.wait_allocatable(f"{driver}/device", free)
        return harness.pod(api, limits={f"{driver}/device": 1}), "normal"
    namespace.apply(harness.claim(api, driver, parameters={"mode": "fast"}))
    return harness.pod(api, claims=[api]), "fast"


def assert_serves_both_apis(cluster, namespace, driver, read_log):
    variable, held = f"{namespace.name.upper().replace('-', '_')}_MODE", {}
    for api, free in [("claim", 2), ("limit", 1)]:
        pod, mode = pod_for(api, cluster, namespace, driver, free)
        namespace.run(pod)
        assert namespace.env(api)[variable] == mode
        device = namespace.exec(api, f"test -c /dev/{namespace.name}-s?; echo /dev/{namespace.name}-s?")
        held[device.rpartition("-")[2]] = mode
    assert sorted(held) == ["s1", "s2"]
    assert "switching" not in read_log()

    namespace.delete("claim", "limit")

    lines = [f"switching {device} off, from mode {mode}" for device, mode in held.items()]
    namespace.wait_for("both releases", lambda: all(line in read_log() for line in lines))
    cluster.wait_allocatable(f"{driver}/device", 2)


def assert_released_after_a_kill(api, cluster, namespace, driver, kill_and_restart, read_log):
    pod, mode = pod_for(api, cluster, namespace, driver)
    namespace.apply(pod)
    folder = cluster.node.path(f"/var/lib/kubelet/plugins/{driver}")
    namespace.wait_for("prepare to stop", lambda: list(folder.rglob("stopped")))
    assert "switching" not in read_log()

    kill_and_restart()
    namespace.delete(api)

    namespace.wait_for("the release", lambda: re.search(f"switching s[12] off, from mode {mode}", read_log()), 90)
    namespace.wait_for("the state to go", lambda: not list(folder.rglob("mode")))


@BY_LANGUAGE
@pytest.mark.parametrize("name", ["usb-radio"])
def test_readmes_tests_and_devlet_check_pass(project, language):
    install_command, *lines = new_projects.commands(project, "Test")
    assert install_command.startswith("pip install")  # The tests' own environment stands in for it.
    if language == "go":
        assert new_projects.run(project, "go vet .", "gofmt -l .") == ""

    printed = new_projects.run(project, *lines)

    assert re.search("3 passed" if language == "shell" else r"^ok\s", printed, re.MULTILINE)
    assert f"{project.name}.example.com/device: 2" in printed
    results = dict(reversed(found) for found in re.findall(r"^(passed|FAILED|n/a) +([\w-]+)", printed, re.MULTILINE))
    hook_rules = ["prepare-hook-repeats", "release-hook-repeats", "release-hook-without-prepare", "stable-ids"]
    assert {results[rule] for rule in ["allocate-succeeds", "prepare-succeeds", *hook_rules]} == {"passed"}


@BY_LANGUAGE
def test_driver_serves_pods_through_both_apis(project, cluster, namespace, driver):
    agent = cluster.start_agent("--config", project / "devlet.yaml")
    assert_serves_both_apis(cluster, namespace, driver, lambda: agent.log)


@BY_LANGUAGE
@pytest.mark.parametrize("api", ["limit", "claim"])
def test_release_gets_the_state_after_the_agent_is_killed_in_prepare(
    project, language, api, cluster, namespace, driver
):
    stop_in_prepare(project, language)
    agent = cluster.start_agent("--config", project / "devlet.yaml")

    def kill_and_restart():
        agent.kill()
        agent.start()

    assert_released_after_a_kill(api, cluster, namespace, driver, kill_and_restart, lambda: agent.log)


@pytest.mark.parametrize("language", ["shell"])
@pytest.mark.parametrize(("tool", "api"), [("manifests", "claim"), ("manifests", "limit"), ("helm", "claim")])
def test_script_in_the_stock_image_gets_its_release_after_a_kill(
    project, tool, api, cluster, node, namespace, driver, install
):
    stop_in_prepare(project, "shell")
    config = project / "devlet.yaml"
    config.write_text(config.read_text().replace("[sh, ./", "[./"))  # This needs the file's mode as well.
    (install.install_chart if tool == "helm" else install.apply_manifests)("--config", config)
    pod = install.wait_ready()

    def kill_and_restart():
        container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        node.run("ctr", "-n", "k8s.io", "tasks", "kill", "--signal", "SIGKILL", container)
        namespace.wait_for("a restart", lambda: install.pods()[0]["status"]["containerStatuses"][0]["restartCount"])
        install.wait_ready()

    assert_released_after_a_kill(api, cluster, namespace, driver, kill_and_restart, lambda: install.log(pod))


@BY_LANGUAGE
@pytest.mark.timeout(480, func_only=True)
def test_readmes_commands_deploy_a_driver_that_serves_both_apis(
    project, cluster, node, image, namespace, driver, tmp_path
):
    install, own_image = harness.Install(cluster, "devlet-system"), f"localhost/{project.name}:test"
    served = cluster.api.version_of("DeviceClass").partition("/")[2]
    manifests = f"{shlex.quote(sys.executable)} -m devlet manifests --resource-api {served}"
    placed = f"{manifests} --name {install.name}"

    def run(line):
        line = line.replace("registry.example.com/devlet:0.1.0", harness.AGENT_IMAGE)
        line = line.replace(f"registry.example.com/{project.name}:0.1.0", own_image).replace("devlet manifests", placed)
        return node.run("bash", "-eo", "pipefail", "-c", f"cd {shlex.quote(str(project))}; {line}", timeout=150)

    applied = ""
    try:
        for line in new_projects.commands(project, "Deploy"):
            if line.startswith("docker "):
                build_driver_image(project, own_image, archive := tmp_path / "own.tar", agent_archive=image)
                import_archive(node, archive)
                archive.unlink()
            elif "--samples" in line:
                # One at a time, since two pods that are made together can both be given the same device.
                objects = yaml.safe_load_all(run(line.partition("|")[0]).replace("busybox:1.37", harness.IMAGE))
                for each in objects:
                    (namespace.run if each["kind"] == "Pod" else namespace.apply)(each)
                    namespace.delete(*namespace.pods())
                    cluster.wait_allocatable(f"{driver}/device", 2)
            elif "kubectl apply" in line:
                run(applied := line)
                [pod] = install.wait_rolled_out()
                assert_serves_both_apis(cluster, namespace, driver, lambda pod=pod: install.log(pod))
            else:
                new_projects.run(project, line)
        assert pod["spec"]["containers"][0]["image"] == own_image
    finally:
        print(install.describe())
        namespace.delete(*namespace.pods(), force=True)
        run(applied.replace("kubectl apply", "kubectl delete --ignore-not-found") or "true")

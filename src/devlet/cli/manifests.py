"""`devlet manifests`."""

import contextlib
import re
import sys
from collections.abc import Callable
from dataclasses import replace

import click

from devlet.cli import flags
from devlet.config.entry import ApiChoice
from devlet.config.source import Source
from devlet.deploy.presets import PRESETS, Preset
from devlet.model.errors import ConfigError
from devlet.model.names import is_dns_label, printable

RESOURCE_APIS = ("v1", "v1beta2", "v1beta1", "v1alpha3")


def _label(text: str) -> str:
    if not is_dns_label(text):
        raise click.BadParameter("use at most 63 lower-case letters, digits and '-'")
    return text


def _folder(path: str) -> str:
    return flags.host_path(re.sub("^/+", "/", path))


def _folder_option(name: str, help: str) -> Callable[[flags.Callback], flags.Callback]:
    return click.option(name, type=_folder, metavar="DIR", help=f"{help} This overrides the preset.")


def _note(text: str) -> None:
    print(f"devlet: {printable(text)}", file=sys.stderr)


@click.command()
@flags.config_source(foreign=False)
@click.option("--image", metavar="IMAGE", help="The container image of the agent.")
@click.option(
    "--name", type=_label, default="devlet", metavar="NAME", help="The name of the DaemonSet and the other objects."
)
@click.option("--namespace", type=_label, default="devlet-system", metavar="NAME", help="The agent's namespace.")
@click.option("--api", type=flags.APIS, help="The APIs to serve. This overrides the config.")
@click.option(
    "--resource-api",
    type=click.Choice(RESOURCE_APIS),
    default="v1",
    help="The version of resource.k8s.io that the cluster serves.",
)
@click.option(
    "--preset",
    type=click.Choice(list(PRESETS)),
    metavar="NAME",
    help=f"Use the folders of a Kubernetes distribution: {', '.join(PRESETS)}.",
)
@_folder_option("--kubelet-dir", "The kubelet's --root-dir.")
@_folder_option("--device-plugin-dir", "The folder that holds kubelet.sock.")
@_folder_option("--cdi-dir", "A folder from which the runtime reads CDI spec files.")
@click.option("--disks", is_flag=True, help="Add what the agent needs to check a disk, even if the config shows none.")
@click.option("--samples", is_flag=True, help="Print only a sample pod for each resource and API.")
def manifests(
    source: Source,
    image: str | None,
    name: str,
    namespace: str,
    api: ApiChoice | None,
    resource_api: str,
    preset: str | None,
    kubelet_dir: str | None,
    device_plugin_dir: str | None,
    cdi_dir: str | None,
    disks: bool,
    samples: bool,
) -> None:
    """Print the Kubernetes objects that run a config or driver on every node.

    Example: devlet manifests --config devlet.yaml --image example.com/devlet:1 | kubectl apply -f -
    """
    from devlet.deploy.bundle import bundle
    from devlet.deploy.install import Install
    from devlet.deploy.needs import needs_of
    from devlet.deploy.objects import objects
    from devlet.deploy.samples import samples as sample_objects
    from devlet.deploy.text import as_yaml

    if not samples and not re.fullmatch(r"[A-Za-z0-9\[][!-~]*", image or ""):
        raise ConfigError("say which image has devlet, like --image example.com/devlet:1")
    # What a driver prints must not get among the objects.
    with contextlib.redirect_stdout(sys.stderr):
        drivers = [needs_of(entry, api, disks=disks) for entry in source.load()]
    for warning in (warning for each in drivers for warning in each.entry.warnings):
        _note(warning)
    if samples:
        for each in drivers:
            if "device-plugin" in each.apis and not each.resources:
                limit = f"{each.entry.domain}/RESOURCE: 1"
                _note(
                    f"{each.entry.name} has no fixed_resources, so no sample asks for one; a pod's limit is '{limit}'"
                )
        found = sample_objects(drivers, resource_api)
    else:
        chosen = PRESETS[preset] if preset else Preset()
        if preset and not chosen.tried:
            _note("; ".join(filter(None, [f"the preset {preset} has not been tried on a cluster", chosen.note])))
        chosen = replace(
            chosen,
            kubelet_dir=kubelet_dir or chosen.kubelet_dir,
            device_plugin_dir=device_plugin_dir or chosen.device_plugin_dir,
            cdi_dir=cdi_dir or chosen.cdi_dir,
        )
        files = bundle(source)
        found = objects(
            Install(
                name=name,
                namespace=namespace,
                image=image or "",
                api=api,
                preset=chosen,
                drivers=drivers,
                files=files,
                resource_api=resource_api,
            )
        )
    # The same bytes in any locale.
    click.echo(as_yaml(found).encode(), nl=False)

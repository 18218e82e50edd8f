"""`devlet manifests`."""

import contextlib
import re
import sys
from dataclasses import replace
from typing import Annotated, Any

import typer

from devlet.cli import flags
from devlet.cli.start import Api, api_choice
from devlet.deploy.presets import PRESETS, Preset
from devlet.model.errors import ConfigError
from devlet.model.names import is_dns_label, printable

RESOURCE_APIS = ("v1", "v1beta2", "v1beta1", "v1alpha3")


def _label(text: str) -> str:
    if not is_dns_label(text):
        raise typer.BadParameter("use at most 63 lower-case letters, digits and '-'")
    return text


def _preset(name: str | None) -> str | None:
    if name is not None and name not in PRESETS:
        raise typer.BadParameter(f"use one of {', '.join(PRESETS)}")
    return name


def _resource_api(version: str) -> str:
    if version not in RESOURCE_APIS:
        raise typer.BadParameter(f"use one of {', '.join(RESOURCE_APIS)}")
    return version


def _folder(path: str | None) -> str | None:
    return None if path is None else flags.host_path(re.sub("^/+", "/", path))


def _folder_option(help: str) -> Any:
    return typer.Option(metavar="DIR", callback=_folder, help=f"{help}, over the preset's.")


def _note(text: str) -> None:
    print(f"devlet: {printable(text)}", file=sys.stderr)


def manifests(
    driver: flags.DriverArgument = None,
    config: flags.Config = None,
    image: Annotated[str | None, typer.Option("--image", metavar="IMAGE", help="The agent's image.")] = None,
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", callback=_label, help="The name of the DaemonSet and the rest.")
    ] = "devlet",
    namespace: Annotated[str, typer.Option(metavar="NAME", callback=_label, help="Where it runs.")] = "devlet-system",
    api: Annotated[Api | None, typer.Option(help="What to serve, over the config's.")] = None,
    resource_api: Annotated[
        str,
        typer.Option(
            metavar="VERSION",
            callback=_resource_api,
            help=f"The cluster's version of resource.k8s.io: one of {', '.join(RESOURCE_APIS)}.",
        ),
    ] = "v1",
    preset: Annotated[
        str | None, typer.Option(metavar="NAME", callback=_preset, help=f"One of {', '.join(PRESETS)}.")
    ] = None,
    kubelet_dir: Annotated[str | None, _folder_option("The kubelet's --root-dir")] = None,
    device_plugin_dir: Annotated[str | None, _folder_option("The folder of kubelet.sock")] = None,
    cdi_dir: Annotated[str | None, _folder_option("Where the runtime reads CDI")] = None,
    disks: Annotated[
        bool,
        typer.Option("--disks", help="Add what the agent needs to check a disk, where the config does not show one."),
    ] = False,
    samples: Annotated[
        bool, typer.Option("--samples", help="Print only a sample pod for each resource and API.")
    ] = False,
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
    source, choice = flags.source(driver, config, None, None), api_choice(api)
    # What a driver prints must not get among the objects.
    with contextlib.redirect_stdout(sys.stderr):
        drivers = [needs_of(entry, choice, disks=disks) for entry in source.load()]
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
                api=choice,
                preset=chosen,
                drivers=drivers,
                files=files,
                resource_api=resource_api,
            )
        )
    # The same bytes in any locale.
    typer.echo(as_yaml(found).encode(), nl=False)

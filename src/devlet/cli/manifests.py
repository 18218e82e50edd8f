"""`devlet manifests`: prints the Kubernetes objects that run a config, or the Helm values that contain them.

This module checks the options, and `devlet.deploy` makes the objects. The command needs no cluster. Standard output has
only YAML, so that it can be piped to kubectl, and notes go to standard error.
"""

import contextlib
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

import click

from devlet.cli import flags
from devlet.config.document import read_document
from devlet.config.entry import ApiChoice, Entry
from devlet.config.source import Source
from devlet.deploy.presets import PRESETS, Preset
from devlet.drivers import optional_modules
from devlet.model.errors import ConfigError
from devlet.model.names import is_dns_label, is_dns_subdomain, printable

RESOURCE_APIS = ("v1", "v1beta2", "v1beta1", "v1alpha3")


def _label(text: str) -> str:
    if not is_dns_label(text):
        raise click.BadParameter("use at most 63 lower-case letters, digits and '-'")
    return text


def _name(text: str) -> str:
    # Dots are allowed because a Helm release's name may have them. The name is also a label's value, hence the 63.
    if not is_dns_subdomain(text) or len(text) > 63:
        raise click.BadParameter("use at most 63 lower-case letters, digits, '-' and '.'")
    return text


def _folder(path: str) -> str:
    return flags.host_path(re.sub("^/+", "/", path))


def _folder_option(*names: str, help: str) -> Callable[[flags.Callback], flags.Callback]:
    return click.option(*names, type=_folder, metavar="DIR", help=f"{help} This overrides the preset.")


def _note(text: str) -> None:
    print(f"devlet: {printable(text)}", file=sys.stderr)


def _files(source: Source, entries: Sequence[Entry]) -> dict[str, str]:
    """The ConfigMap's data. The agent's pod lacks this command's flags and variables, so the file must say it all."""
    from devlet.deploy.config_map import CONFIG_KEY, config_map_data

    document = read_document(source.config) if source.config else None
    for module in optional_modules("formats"):
        if text := module.as_file(entries, document, source.flags):
            _note(f"the ConfigMap has the config written anew as one file, for the domain {entries[0].domain}")
            return {CONFIG_KEY: text}
    return config_map_data(source, entries)


@click.command()
@flags.config_source()
@click.option("--image", metavar="IMAGE", help="The container image of the agent.")
@click.option(
    "--name", type=_name, default="devlet", metavar="NAME", help="The name of the objects, and of the Helm release."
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
@_folder_option("--kubelet-dir", help="The kubelet's --root-dir.")
@_folder_option("--device-plugin-dir", "--plugin-directory", help="The folder that holds kubelet.sock.")
@_folder_option("--cdi-dir", help="A folder from which the runtime reads CDI spec files.")
@click.option("--disks", is_flag=True, help="Add what the agent needs to check a disk, even if the config shows none.")
@click.option("--rolling-config", is_flag=True, help="Roll an edit of the config out node by node, like a new image.")
@click.option("--no-namespace", is_flag=True, help="Leave out the Namespace, which something else creates and deletes.")
@click.option(
    "--cluster-view", is_flag=True, help="Let 'status --cluster', 'cordon --node' and 'drain' work from a workstation."
)
@click.option("--samples", is_flag=True, help="Print only a sample pod for each resource and API.")
@click.option("--helm-values", is_flag=True, help="Print the values for the Helm chart instead of the objects.")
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
    rolling_config: bool,
    no_namespace: bool,
    cluster_view: bool,
    samples: bool,
    helm_values: bool,
) -> None:
    """Print the Kubernetes objects that run a config or driver on every node.

    Example: devlet manifests --config devlet.yaml --image example.com/devlet:1 | kubectl apply -f -
    """
    from devlet.deploy import output, revision
    from devlet.deploy.install import Install
    from devlet.deploy.needs import needs_of
    from devlet.deploy.objects import installed_objects
    from devlet.deploy.samples import sample_objects

    if samples and helm_values:
        raise click.UsageError("--samples and --helm-values print different things; give only one of them")
    needs_no_image = samples or (helm_values and image is None)
    if not needs_no_image and not re.fullmatch(r"[A-Za-z0-9\[][!-~]*", image or ""):
        raise ConfigError("say which image has devlet, like --image example.com/devlet:1")
    # Whatever a driver prints would otherwise be mixed into the YAML.
    with contextlib.redirect_stdout(sys.stderr):
        drivers = [needs_of(entry, api, disks=disks) for entry in source.load()]
    for warning in (warning for each in drivers for warning in each.warnings):
        _note(warning)
    if samples:
        for each in drivers:
            if "device-plugin" in each.apis and not each.fixed_resources:
                limit = f"{each.entry.domain}/RESOURCE: 1"
                _note(
                    f"{each.entry.name} has no fixed_resources, so no sample asks for one; a pod's limit is '{limit}'"
                )
        text = output.as_yaml(sample_objects(drivers, resource_api))
    else:
        chosen = PRESETS[preset] if preset else Preset()
        if preset:
            _note("; ".join(filter(None, [f"the preset {preset} has not been tried on a cluster", chosen.note])))
        install = Install(
            name=name,
            namespace=namespace,
            image=image or "",
            api=api,
            preset=replace(
                chosen,
                kubelet_dir=kubelet_dir or chosen.kubelet_dir,
                device_plugin_dir=device_plugin_dir or chosen.device_plugin_dir,
                cdi_dir=cdi_dir or chosen.cdi_dir,
            ),
            drivers=drivers,
            files=_files(source, [each.entry for each in drivers]),
            cluster_view=cluster_view,
            resource_api=resource_api,
            rolling_config=rolling_config,
            has_namespace=not no_namespace,
        )
        if not rolling_config and (why := revision.problem(install)):
            _note(f"a change of the drivers' code will not be rolled out or undone with the DaemonSet: {why}")
        folders = {"kubeletDir": kubelet_dir, "devicePluginDir": device_plugin_dir, "cdiDir": cdi_dir}
        options = {"api": api, "preset": preset, "disks": disks, **folders}
        options |= {"rollingConfig": rolling_config, "noNamespace": no_namespace, "clusterView": cluster_view}
        text = output.helm_values(install, options) if helm_values else output.as_yaml(installed_objects(install))
    # Bytes, so that the output is UTF-8 in any locale.
    click.echo(text.encode(), nl=False)

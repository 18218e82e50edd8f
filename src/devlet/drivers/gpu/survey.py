"""Lists this machine's GPUs for `devlet devices` with no config, with a rule for each model.

A GPU that cannot be used, such as one whose kernel driver is not loaded, is listed with a warning and gets no rule.
"""

import re
from collections.abc import Sequence

import yaml

import devlet
from devlet.drivers.gpu.driver import Gpus
from devlet.drivers.gpu.maker import Gpu, LeftOut
from devlet.drivers.gpu.rules import DEFAULT_RESOURCE, WHOLE
from devlet.drivers.gpu.settings import GpuSettings
from devlet.model.extensions import SurveyLine
from devlet.model.names import printable, short_list


def survey(host: devlet.Host) -> list[SurveyLine]:
    driver: Gpus = Gpus()
    driver.name, driver.host, driver.settings = "gpu.example.com", host, GpuSettings()
    try:
        found = list(driver.gpus())
    finally:
        driver.stop()
    alike: dict[tuple[str, str, str, str | None], list[Gpu]] = {}
    for gpu in (each for each in found if isinstance(each, Gpu)):
        alike.setdefault((gpu.kind, gpu.vendor, gpu.model, gpu.profile), []).append(gpu)
    partitioned = {model for _, _, model, profile in alike if profile}
    has_one_model = sum(kind == "gpu" for kind, *_ in alike) == 1
    lines: list[SurveyLine] = []
    for (kind, _, model, profile), gpus in alike.items():
        name = kind if kind == "npu" or has_one_model else _slug(model, profile)
        while any(line.resource == name for line in lines):
            name += f"-{len(lines) + 1}"
        lines.append(_line(name, gpus, model in partitioned))
    problems = (each for each in found if isinstance(each, devlet.Skipped) and not isinstance(each, LeftOut))
    return lines + [
        SurveyLine("gpu", printable(each.name), (), DEFAULT_RESOURCE, {}, printable(f"{each.name}: {each.reason}"))
        for each in problems
    ]


def _slug(model: str, profile: str | None) -> str:
    words = "-".join(re.findall("[a-z0-9]+", model.lower()))[:36].rstrip("-") or DEFAULT_RESOURCE
    return "-".join([words, *re.findall("[a-z0-9.]+", (profile or "")[:20])])


def _line(resource: str, gpus: Sequence[Gpu], needs_profile: bool) -> SurveyLine:
    first = gpus[0]
    rule: dict[str, object] = {"vendor": first.vendor, "model": first.model}
    rule |= {"kind": first.kind} if first.kind != "gpu" else {}
    rule |= {"profile": first.profile or WHOLE} if needs_profile else {}
    facts = [f"{len(gpus)} x {first.model}", first.profile, first.memory and f"{first.memory >> 20}Mi"]
    description = f"{', '.join(str(fact) for fact in facts if fact)}, at {short_list(gpu.address for gpu in gpus)}"
    nodes = tuple(dict.fromkeys(node.host_path for gpu in gpus for node in gpu.edits.device_nodes))
    warning = next((printable(f"{gpu.id}: {gpu.fault}") for gpu in gpus if gpu.fault), None)
    return SurveyLine(first.kind, printable(description), nodes, resource, rule, warning)


def example_entry(found: Sequence[SurveyLine]) -> str:
    """With no usable GPU, the entry has no rules, and so offers every GPU once its driver works."""
    rules = [
        yaml.safe_dump({each.resource: each.config}, default_flow_style=True, sort_keys=False, width=2**20)
        for each in found
        if each.config
    ]
    lines = ["  resources:", *(f"    {rule.strip()[1:-1]}" for rule in rules)] if rules else []
    return "\n".join(["- type: gpu", "  name: gpu.example.com", *lines])

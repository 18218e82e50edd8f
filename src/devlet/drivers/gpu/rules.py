"""Decides which resource a GPU belongs to. Everything here is a pure function of the settings and the GPU."""

import re
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from devlet.drivers.gpu.maker import Gpu
from devlet.drivers.gpu.presets import PRESETS, SHARED_SUFFIX, Preset
from devlet.drivers.gpu.settings import GpuSettings, Rule
from devlet.model.quantity import quantity

DEFAULT_RESOURCE = "gpu"
WHOLE = "none"
"""The profile of a GPU that is not a partition."""


class Placement(NamedTuple):
    resource: str
    shares: int = 1


def _fits(text: str, glob: str | None) -> bool:
    # Some models have brackets in their names, which a glob would read as a set of characters.
    return glob is None or text.lower() == glob.lower() or fnmatchcase(text.lower(), glob.lower())


def _is_made_on_demand(gpu: Gpu) -> bool:
    return bool(gpu.profile and gpu.consumes)


def matches(rule: Rule, gpu: Gpu) -> bool:
    """A partition that is made on demand needs a rule with a profile, or a pod that asks for a GPU could get a part."""
    return (
        rule.kind == gpu.kind
        and rule.vendor in (None, gpu.vendor)
        and _fits(gpu.model, rule.model)
        and _fits(gpu.profile or WHOLE, rule.profile)
        and not (rule.profile is None and _is_made_on_demand(gpu))
        and (rule.address is None or gpu.address in rule.address)
        and (rule.min_memory is None or (gpu.memory is not None and gpu.memory >= quantity(rule.min_memory)))
        and (rule.max_memory is None or (gpu.memory is not None and gpu.memory <= quantity(rule.max_memory)))
    )


def _place_by_preset(settings: GpuSettings, preset: Preset, gpu: Gpu) -> Placement:
    """A resource with one of the other plugin's names has only the GPUs that pods expect under that name."""
    usual = preset.resource_of(gpu)
    for name, rule in settings.rules():
        is_usual = name.removesuffix(SHARED_SUFFIX) == usual
        filled = replace(rule, kind=preset.kind, profile=rule.profile or ("*" if is_usual else None))
        if (is_usual or not preset.owns(name)) and matches(filled, gpu):
            return Placement(name, rule.shares)
    return Placement(usual)


def place(settings: GpuSettings, gpu: Gpu) -> Placement | None:
    if settings.preset:
        return _place_by_preset(settings, PRESETS[settings.preset], gpu)
    if settings.resources is not None:
        return next((Placement(name, rule.shares) for name, rule in settings.rules() if matches(rule, gpu)), None)
    if _is_made_on_demand(gpu):
        return Placement(f"{DEFAULT_RESOURCE}-{re.sub('[^A-Za-z0-9._-]', '.', str(gpu.profile))}")
    return Placement(DEFAULT_RESOURCE) if gpu.kind == "gpu" else None

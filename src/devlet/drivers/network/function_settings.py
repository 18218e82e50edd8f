"""The settings of an SR-IOV virtual function, and the rules for who may choose them.

The operator gives values in the config, in a profile or in a DeviceClass, and the later of these wins. The pod's author
is not trusted: a VLAN is a way into another network, and trust or a spoof check that is off lets a pod read or forge
other machines' traffic. So a claim may set only what the config allows. Each message starts with the key that is wrong.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from msgspec import Meta

from devlet.model.schema import camel_case

_HIGHEST_VLAN = 4094
_Rate = Annotated[int, Meta(ge=0, le=10_000_000)]


@dataclass(frozen=True, kw_only=True)
class FunctionSettings:
    """A setting that is left out stays as the card has it."""

    vlan: Annotated[int | None, Meta(ge=0, le=_HIGHEST_VLAN, description="A function's VLAN, or 0 for none.")] = None
    vlan_qos: Annotated[int | None, Meta(ge=0, le=7, description="The priority in its VLAN tag.")] = None
    vlan_protocol: Literal["802.1q", "802.1ad"] | None = None
    trust: Annotated[bool | None, Meta(description="Let it be promiscuous and change its MAC.")] = None
    spoof_check: Annotated[bool | None, Meta(description="Drop what it sends from another MAC.")] = None
    min_tx_rate: Annotated[_Rate | None, Meta(description="Its guaranteed rate in Mbit/s.")] = None
    max_tx_rate: Annotated[_Rate | None, Meta(description="Its highest rate in Mbit/s, or 0 for no limit.")] = None
    link_state: Literal["auto", "enable", "disable"] | None = None


_KEYS = {field.name: camel_case(field.name) for field in fields(FunctionSettings)}


def merged(*layers: FunctionSettings) -> dict[str, Any]:
    """The values that the layers give, by their keys in the config. Raises ValueError if they contradict each other."""
    values = {
        key: value for layer in layers for name, key in _KEYS.items() if (value := getattr(layer, name)) is not None
    }
    for key, neutral in (("vlanQos", 0), ("vlanProtocol", "802.1q")):
        if values.get(key, neutral) != neutral and not values.get("vlan"):
            raise ValueError(f"{key}: it needs a VLAN; set 'vlan' to 1 or more, or remove it")
    if 0 < (highest := values.get("maxTxRate", 0)) < values.get("minTxRate", 0):
        raise ValueError(f"minTxRate: it is above maxTxRate; give at most {highest}")
    return values


def vlan_ranges(written: Sequence[int | str]) -> list[range]:
    ranges = []
    for index, item in enumerate(written):
        ends = re.fullmatch("([0-9]{1,4})(?: ?- ?([0-9]{1,4}))?", str(item))
        if not ends or not int(ends[1]) <= int(ends[2] or ends[1]) <= _HIGHEST_VLAN:
            fix = f"write it like 100 or 100-199, up to {_HIGHEST_VLAN}"
            raise ValueError(f"allowedVlans[{index}]: {item!r:.40} is not a VLAN or a range of them; {fix}")
        ranges.append(range(int(ends[1]), int(ends[2] or ends[1]) + 1))
    return ranges


def check_claim(
    params: FunctionSettings,
    set_by_claim: Collection[str],
    *,
    allow: Collection[str],
    vlans: Sequence[int | str],
    ceiling: int | None,
) -> None:
    """Raise ValueError for what the claim may not set. A null counts, since it would take away the class's value."""
    for name, key in _KEYS.items():
        if name not in set_by_claim:
            continue
        value = getattr(params, name)
        if key == "vlan":
            if not any(value in each for each in vlan_ranges(vlans)):
                choices = ", ".join(map(str, vlans)) or "none"
                raise ValueError(f"vlan: a claim may choose {choices}; remove it, or have it added to 'allowedVlans'")
        elif key in ("vlanProtocol", "linkState"):
            raise ValueError(f"{key}: only the config or a DeviceClass may set it; remove it from the claim")
        elif key not in allow:
            raise ValueError(f"{key}: the resource does not allow it; remove it, or have it added to 'allow'")
        elif key == "maxTxRate" and not 0 < (value or 0) <= (ceiling or value or 1):
            raise ValueError(f"maxTxRate: a claim cannot lift the limit; give 1 to {ceiling or 'any number of'} Mbit/s")

"""A config file of smarter-device-manager, read as it is."""

from devlet.config.document import Document
from devlet.config.entry import Entry
from devlet.config.lenient import decode_leniently
from devlet.drivers.compatible.smarter import RESOURCES_LIMIT, Rule, SmarterDeviceManager, SmarterSettings
from devlet.model.names import printable
from devlet.model.schema import Invalid, KeyPath

DOMAIN = "smarter-devices"


def entries(document: Document) -> list[Entry]:
    warnings: list[str] = []

    def warn(path: KeyPath, text: str) -> None:
        warnings.append(printable(f"{document.place(path)}: {text}"))

    if len(document.root) > RESOURCES_LIMIT:
        raise Invalid((), f"{len(document.root)} rules are listed; keep at most {RESOURCES_LIMIT}")
    rules: tuple[Rule, ...] = decode_leniently(tuple[Rule, ...], document.root, (), warn)
    for index, rule in enumerate(rules):
        if not rule.nummaxdevices:
            warn((index,), f"{rule.devicematch!r:.80} offers nothing; set nummaxdevices to how many pods may share it")
    entry = Entry(
        driver=SmarterDeviceManager,
        name=DOMAIN,
        domain=DOMAIN,
        api="device-plugin",
        settings=SmarterSettings(rules),
        place=document.place(),
        warnings=tuple(warnings),
    )
    return [entry]

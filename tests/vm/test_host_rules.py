"""The `host` driver's rules and survey, on a real kernel's /sys and udev's own database. No kubelet is needed."""

import json
import sys

import pytest
import yaml

from tests.vm.installed import HOST, recipe
from tests.vm.test_discovery import devices_command, nodes_by_id

# QEMU has no USB printer. The kernel makes one itself, on a USB controller that exists only in software.
PRINTER = """
modprobe -a dummy_hcd usb_f_printer
mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
mkdir -p /sys/kernel/config/usb_gadget/printer; cd /sys/kernel/config/usb_gadget/printer
echo 0x0525 >idVendor; echo 0xa4a8 >idProduct
mkdir -p strings/0x409 configs/c.1 functions/printer.0; echo P1 >strings/0x409/serialnumber
test -L configs/c.1/printer.0 || ln -s functions/printer.0 configs/c.1/
echo dummy_udc.0 >UDC
"""


@pytest.mark.slow
def test_rules_find_each_devices_own_nodes_and_the_survey_suggests_a_working_config(guest, camera):
    """This is one test, because each start of Python takes the guest several seconds."""
    guest.plug("speaker", "usb-audio", port="3", serial="S1", audiodev="silence")
    guest.plug("uio", "edu", bus="spare1")
    guest.shell(PRINTER)
    guest.shell("modprobe uio_pci_generic; echo 1234 11e8 >/sys/bus/pci/drivers/uio_pci_generic/new_id")
    guest.wait_until("test -e /dev/uio0 -a -e /dev/snd/controlC1 -a -e /dev/usb/lp0")
    # Rebinding frees the HDA card's number 0, which a card that cannot record then takes.
    hda = "/sys/bus/pci/drivers/snd_hda_intel"
    guest.shell(f"echo 0000:00:05.0 >{hda}/unbind")
    try:
        guest.plug("speaker2", "usb-audio", port="4", serial="S2", audiodev="silence")
        guest.wait_until("test -e /dev/snd/controlC0")
        guest.shell(f"echo 0000:00:05.0 >{hda}/bind")
        guest.wait_until("test -e /dev/snd/pcmC2D0c")
        with guest.serial_adapter("A50285BI") as meter, guest.serial_adapter("B2") as other:
            other.plug(port=1)
            tty = meter.plug(port=2)
            guest.shell("udevadm settle")
            survey = guest.run(sys.executable, "-m", "devlet", "devices")
            by_driver = yaml.safe_load(survey[survey.index("# Save this") :])["drivers"]
            [suggested] = (each for each in by_driver if each["type"] == "host")
            resources = yaml.safe_load(recipe("meter:") + recipe("capture:")) | {
                "printer": {"usb": {"vendor": "0525"}},
                "uio": {"pci": {"vendor": "1234"}},
                "camera": {"udev": {"ID_V4L_PRODUCT": "vivid"}},
                "folder": {"path": "/dev/dri"},
            }
            entries = [{"type": "host", "name": HOST, "resources": resources}, suggested]
            found = devices_command(guest, json.dumps({"drivers": entries}))
    finally:
        guest.unplug_all()
        guest.shell("echo >/sys/kernel/config/usb_gadget/printer/UDC")
        guest.shell(f"echo 0000:00:05.0 >{hda}/unbind || true; echo 0000:00:05.0 >{hda}/bind")
        guest.wait_until("test -e /dev/snd/pcmC0D0c")
    print(survey)  # shown if the test failed

    def same(*nodes):
        return {f"/dev/{node}": f"/dev/{node}" for node in nodes}

    by_rules = nodes_by_id(found[HOST])
    assert [node for node in by_rules.pop("usb-0525-P1") if not node.startswith("/dev/bus/usb/")] == ["/dev/usb/lp0"]
    assert by_rules == {
        "usb-0403-A50285BI/1.0/tty": {"/dev/meter": f"/dev/{tty}"},
        "snd/controlC2": same("snd/controlC2", "snd/pcmC2D0c", "snd/timer"),
        "pci-0000:02:00.0": same("uio0"),
        "v4l/by-path/platform-vivid.0-video-index0": same("video5"),
        "dri": same("dri"),
    }
    by_resource = {device["resource"]: device for device in found[HOST]["devices"]}
    assert by_resource["meter"]["attributes"]["room"] == "cellar"
    assert f"[{guest.shell('stat -c %g /dev/dri/card0')}]" in " ".join(by_resource["folder"]["notes"])

    offered = found[suggested["name"]]
    assert all(offered["resources"].values())
    nodes = nodes_by_id(offered)
    assert nodes["pci-0000:00:05.0"] == same("snd/controlC2", "snd/hwC2D0", "snd/pcmC2D0c", "snd/pcmC2D0p")
    assert nodes["v4l/by-path/platform-vivid.0-video-index0"] == {"/dev/video0": "/dev/video5"}
    assert nodes["usb-0403-B2"].keys().isdisjoint(nodes["usb-0403-A50285BI"])
    assert "vivid-000-vid-cap" in survey
    assert "ttyS0" not in nodes
    assert any("/dev/ttyS0" in line and "console" in line for line in survey.splitlines())

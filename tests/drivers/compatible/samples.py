"""Other plugins' configs as people write them, and a machine for them to match."""

from devlet.config.source import Source

GITOPS = """\
---
devices:
  - name: tunnel
    groups:
      - count: 1000
        paths:
          - path: /dev/net/tun

  - name: transcode
    groups:
      - count: 4
        paths:
          - path: /dev/dri
  # - name: tpu
  #   groups:
  #     - paths:
  #         - path: /dev/apex_1
  - name: any-usb
    groups:
    - paths:
      - path: /dev/bus/usb
"""

LINK = "/dev/serial/by-id/usb-Example_Labs_Mesh_3.0_USB_Coordinator_Mk2_00aa11bb22cc33dd44ee55ff66aa77bb-if00-port0"
SERIAL_DEVICES = (
    f"name: mesh-radio\ngroups:\n  - count: 1\n    paths:\n      - path: {LINK}\n",
    '{"name": "meter", "groups": [{"paths": [{"path": "/dev/ttyUSB-meter", "mountPath": "/dev/ttyUSB0"}]}]}',
    "name: any-serial\ngroups:\n"
    + "".join(f"  - paths:\n      - path: /dev/{glob}\n" for glob in ("ttyUSB*", "ttyACM*", "cu.*")),
)

USB = """\
devices:
  - name: vision-stick
    groups:
      - count: 1
        usb:
          - vendor: 1a6e
            product: 089a
      - count: 1
        usb:
          - product: 9302
            vendor: 18d1
  - name: bench-uart
    groups:
      - usb:
          - vendor: 0403
            product: 6001
  - name: aircraft-sdr
    groups:
      - usb:
          - vendor: "0bda"
            product: "2838"
            serial: "00000417"
  - name: label-printers
    groups:
      - usb:
          - vendor: "04f9"
            product: "20A7"
"""

SMARTER = """\
- devicematch: ^snd$
  nummaxdevices: 20
- devicematch: ^ttyUSB[0-9]*$
  nummaxdevices: 1
- devicematch: ^net/tun$
  nummaxdevices: 3
- devicematch: ^gpiomem$
  nummaxdevices: 40
"""


def from_flags(*devices, domain=None, config=None):
    """The entries for generic-device-plugin's --device and --domain."""
    return Source(config=config, flags={"--device": devices} | ({"--domain": [domain]} if domain else {})).load()


def plug_usb(machine, port, ids, number, serial=None):
    bus, folder = port.partition("-")[0], f"/sys/devices/pci0000:00/usb/{port}"
    vendor, product = ids.split(":")
    files = {"idVendor": vendor, "idProduct": product, "busnum": bus, "devnum": number, "serial": serial}
    for name, text in files.items():
        if text is not None:
            machine.write(f"{folder}/{name}", f"{text}\n")
    machine.link(f"/sys/bus/usb/devices/{port}", f"../../../devices/pci0000:00/usb/{port}")
    machine.write(f"/dev/bus/usb/{int(bus):03}/{number:03}")


def furnish(machine):
    for name in ("net/tun", "dri/card0", "dri/renderD128", "ttyUSB0", "ttyUSB1", "snd/controlC0", "snd/pcmC0D0c"):
        machine.write(f"/dev/{name}")
    machine.link(LINK, "../../ttyUSB0")
    machine.link("/dev/ttyUSB-meter", "ttyUSB1")
    plug_usb(machine, "1-1", "18d1:9302", 2)
    plug_usb(machine, "3-1", "0403:6001", 14)
    plug_usb(machine, "3-2", "0bda:2838", 3, "00000417")
    plug_usb(machine, "3-3", "0bda:2838", 4, "00000418")
    plug_usb(machine, "3-4", "04f9:20a7", 5, "A")
    plug_usb(machine, "3-5", "04f9:20a7", 6, "B")


def counts(node):
    return {resource.partition("/")[2]: len(node.healthy(resource)) for resource in node.device_plugins.devices}


def nodes_of(pod):
    return {inside: node.host_path for inside, node in pod.main.device_nodes.items()}

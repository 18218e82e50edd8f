"""Opens a PCI function through VFIO, as QEMU does. The numbers are those of include/uapi/linux/vfio.h in Linux."""

import fcntl
import os

SET_IOMMU, SET_CONTAINER, GET_DEVICE_FD = 0x3B66, 0x3B68, 0x3B6A
TYPE1V2_IOMMU = 3
CONFIG_SPACE = 7 << 40


def open_device(address):
    """The descriptors of the device, its group and their container."""
    number = os.path.basename(os.readlink(f"/sys/bus/pci/devices/{address}/iommu_group"))
    container, group = os.open("/dev/vfio/vfio", os.O_RDWR), os.open(f"/dev/vfio/{number}", os.O_RDWR)
    fcntl.ioctl(group, SET_CONTAINER, container.to_bytes(4, "little"))
    fcntl.ioctl(container, SET_IOMMU, TYPE1V2_IOMMU)
    return fcntl.ioctl(group, GET_DEVICE_FD, bytearray(address.encode())), group, container


def vendor_of(address, meanwhile=lambda: None):
    descriptors = open_device(address)
    meanwhile()
    vendor = os.pread(descriptors[0], 2, CONFIG_SPACE)[::-1].hex()
    for descriptor in descriptors:
        os.close(descriptor)
    return vendor

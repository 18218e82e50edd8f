"""Runs the `gpu` driver, with no agent, on a generated host root."""

from devlet import Device, Skipped
from devlet.agent.dryrun import DryHost
from devlet.drivers.gpu.driver import Gpus
from devlet.drivers.gpu.settings import GpuSettings
from devlet.platform.root import HostRoot

NAME = "gpu.example.com"


def driver_on(root, resources=None):
    driver = Gpus()
    driver.name, driver.settings, driver.host = NAME, GpuSettings(resources), DryHost("node", HostRoot(root), "/data")
    return driver


def devices_of(driver):
    return {each.id: each for each in driver.discover() if isinstance(each, Device)}


def skipped_by(driver):
    return {each.name: each.reason for each in driver.discover() if isinstance(each, Skipped)}


def nodes_of(device):
    return [node.host_path for node in device.edits.device_nodes]

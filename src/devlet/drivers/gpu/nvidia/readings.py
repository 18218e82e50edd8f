"""Reads a GPU's load and sensors from NVML, which must be initialised.

Each number is optional. In MIG mode, for example, NVML has no utilisation.
"""

from collections.abc import Callable
from typing import Any

import pynvml

from devlet.drivers.gpu.maker import Readings


def read(address: str) -> Readings:
    handle = pynvml.nvmlDeviceGetHandleByPciBusId(address)

    def ask(function: Callable[..., object], *arguments: object) -> Any:
        try:
            return function(handle, *arguments)
        except pynvml.NVMLError:
            return None

    rates = ask(pynvml.nvmlDeviceGetUtilizationRates)
    # Version 1 of this call counts the memory that the driver reserves as used.
    memory = ask(pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlMemory_v2)
    celsius = ask(pynvml.nvmlDeviceGetTemperatureV, pynvml.NVML_TEMPERATURE_GPU)
    if celsius is None:  # Older drivers have only this call, which nvml.h deprecates.
        celsius = ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU)
    milliwatts = ask(pynvml.nvmlDeviceGetPowerUsage)
    return Readings(
        utilization_ratio=rates and rates.gpu / 100,
        memory_used_bytes=memory and memory.used,
        memory_total_bytes=memory and memory.total,
        temperature_celsius=celsius,
        power_watts=milliwatts and milliwatts / 1000,
    )

"""The agent is killed at each step of binding a function and of giving it back."""

import pytest

from tests.drivers.vfio.crashes import CASES, PREPARE_STEPS, crash_and_recover


@pytest.mark.parametrize(("api", "step"), CASES)
async def test_function_returns_to_its_own_driver(kernel, node, config, api, step):
    kernel.nic()
    during, after = await crash_and_recover(node, config(), api, step, kernel.binding, kernel.write)
    assert during == (None if step in PREPARE_STEPS and api != "retried" else ("vfio-pci", "vfio-pci"))
    assert after == ("igbvf", "(null)")

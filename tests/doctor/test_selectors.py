import pytest

from devlet.doctor.selectors import SelectorError, compile_selector
from devlet.model.doctor import CannotCheck

DEVICE = {
    "name": "gpu-0",
    "attributes": {"cores": {"int": 8}, "firmware": {"version": "1.10.0-rc.2"}, "pci.io/root": {"string": "p0"}},
    "capacity": {"memory": {"value": "80Gi"}, "power": {"value": "3e2"}},
}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("device.driver == 'd.io' && device.attributes['d.io'].cores > 4", True),
        ("device.attributes['pci.io'].root == 'p0'", True),
        ("has(device.attributes['unknown.io'].cores)", False),
        ("device.attributes['d.io'].?model.orValue('') == 'a100'", False),
        ("cel.bind(a, device.attributes['d.io'], a.cores in [8, 16])", True),
        ("device.capacity['d.io'].memory.compareTo(quantity('81920Mi')) == 0", True),
        ("device.capacity['d.io'].memory.isGreaterThan(quantity('100G'))", False),
        ("device.capacity['d.io'].power == quantity('300')", True),
        ("device.attributes['d.io'].firmware.isGreaterThan(semver('1.9.0'))", True),
        ("device.attributes['d.io'].firmware.isLessThan(semver('1.10.0'))", True),
        ("device.attributes['d.io'].firmware.isLessThan(semver('1.10.0-rc.10'))", True),
        ("device.attributes['d.io'].firmware.minor() == 10", True),
    ],
)
@pytest.mark.cel
def test_selector_is_evaluated_as_the_scheduler_would(expression, expected):
    assert compile_selector(expression)("d.io", DEVICE) is expected


@pytest.mark.cel
def test_missing_attribute_is_an_error_of_the_selector():
    with pytest.raises(SelectorError, match="model"):
        compile_selector("device.attributes['d.io'].model == 'x'")("d.io", DEVICE)


@pytest.mark.cel
def test_function_that_only_the_scheduler_has_is_no_fault_of_the_selector():
    with pytest.raises(CannotCheck, match="isURL"):
        compile_selector("isURL(device.driver)")

import pytest

from devlet.model.metrics import ITEMS_LIMIT, NAMES_LIMIT, check_metrics

GOOD = {"good": {"watts": 1.5}}
NAMES = ("", "Watts", "a b", "a\n", "1a", "a{b}", "a" * 101, "a_created", "created", 3)
VALUES = ("1", float("nan"), float("inf"), 10**400, [1], 1j)


@pytest.mark.parametrize(
    "bad",
    [
        *({"a": {name: 1}} for name in NAMES),
        *({"a": {"watts": value}} for value in VALUES),
        *({id: {"watts": 1}} for id in ("", 1, "a\nb", "\udc80", "a" * 257)),
        {"a": {"errors_total": -1}},
        {"a": 1},
    ],
)
def test_bad_item_is_reported_and_costs_no_other(bad):
    values, problem = check_metrics(bad | GOOD)
    assert values == GOOD and problem


def test_none_is_no_value_and_no_problem():
    assert check_metrics({"a": {"watts": None, "up": True}, "b": {}}) == ({"a": {"up": 1}}, None)


@pytest.mark.parametrize(
    ("flood", "kept"),
    [
        (lambda: {"a": {f"n{n}": n for n in range(1000)}}, NAMES_LIMIT),
        (lambda: {str(n): {"n": n} for n in range(ITEMS_LIMIT + 1)}, ITEMS_LIMIT),
        (lambda: {str(n): {} for n in range(ITEMS_LIMIT + 1)}, 0),
        (lambda: [("a", 1)], 0),
    ],
)
def test_flood_or_wrong_type_is_cut_off(flood, kept):
    values, problem = check_metrics(flood())
    assert sum(map(len, values.values())) == kept and problem

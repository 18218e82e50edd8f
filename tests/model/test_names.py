import hashlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devlet.model import names

ANY_TEXT = st.text(st.characters(exclude_categories=()) | st.sampled_from("a-.0A"), max_size=100)


@settings(derandomize=True, deadline=None)
@given(ANY_TEXT, ANY_TEXT)
def test_any_text_gets_a_label_of_its_own(one, other):
    label = names.dns_label(one)
    assert names.is_dns_label(label)
    assert names.dns_label(label) == label
    assert (label == names.dns_label(other)) == (one == other)


def test_labels_never_change_because_claims_store_them():
    assert names.dns_label("gpu-0") == "gpu-0"
    assert names.dns_label("0000:3B:00.0") == "0000-3b-00-0-" + hashlib.sha256(b"0000:3B:00.0").hexdigest()[:10]
    assert names.dns_label("") == "e3b0c44298"
    assert len(names.dns_label("a" * 64)) == 63


@settings(derandomize=True, deadline=None)
@given(ANY_TEXT)
def test_any_text_can_be_shown_on_one_line(text):
    shown = names.printable(text)
    assert shown.isprintable()
    assert (shown == text) == text.isprintable()


@pytest.mark.parametrize(
    ("problem", "good", "bad"),
    [
        (names.driver_name_problem, ["a", "gpu.example.com", "a" * 63], ["", "a" * 64, "A", "a..b", "-a", "a\n"]),
        (names.domain_problem, ["a.b", "a" * 244], ["a" * 245, "kubernetes.io", "x.kubernetes.io", "requests.a"]),
        (names.resource_problem, ["a", "My_gpu.v2", "a" * 63], ["", "a" * 64, "a/b", "_a", "a-", "a\n", "é"]),
        (names.attribute_name_problem, ["_a", "a" * 32, "example.com/a"], ["a" * 33, "1a", "a-b", "/a", "A.b/c"]),
    ],
)
def test_names_follow_kubernetes_rules(problem, good, bad):
    assert [name for name in good if problem(name)] == []
    assert [name for name in bad if not problem(name)] == []

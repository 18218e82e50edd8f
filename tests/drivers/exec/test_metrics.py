import pytest


def start(node, printed, **keys):
    script = f"""case $1 in discover) echo '[{{"id": "a", "resource": "board"}}]';; metrics) {printed};; esac"""
    node.start("exec", {"name": "fpga.example.com", "command": ["sh", "-c", script, "sh"], **keys})


@pytest.mark.parametrize("asked", [False, True])
def test_program_publishes_numbers_only_if_its_entry_says_so(devlet_node, asked):
    start(devlet_node, r"""echo "{\"$DEVLET_DEVICES\": {\"power_watts\": 7.5}}" """, metrics=asked)
    assert devlet_node.metrics() == ({"a": {"power_watts": 7.5}} if asked else {})


@pytest.mark.parametrize(("printed", "cause"), [("echo hot", "not JSON"), ("echo []", "list"), ("sleep 60", "killed")])
def test_program_that_prints_no_numbers_is_reported(devlet_node, printed, cause):
    start(devlet_node, printed, metrics=True, timeoutSeconds={"metrics": 0.3 if cause == "killed" else 60})
    with pytest.raises(AssertionError, match=cause):
        devlet_node.metrics()

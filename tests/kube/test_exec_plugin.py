import pytest

from devlet.kube import exec_plugin


async def test_time_limit_also_ends_the_children_of_a_script(monkeypatch):
    """The child would outlast the test's own time limit."""
    monkeypatch.setattr(exec_plugin, "_PLUGIN_SECONDS", 0.2)
    with pytest.raises(ValueError, match="took over"):
        await exec_plugin.run_exec_plugin({"command": "sh", "args": ["-c", "sleep 300 & wait"]}, {}, b"")

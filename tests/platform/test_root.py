import pytest

from devlet.platform.root import HostRoot


def test_links_and_dots_never_lead_out_of_the_host_root(tmp_path):
    (tmp_path / "run/x").mkdir(parents=True)
    (tmp_path / "var").mkdir()
    (tmp_path / "var/run").symlink_to("/run")
    (tmp_path / "up").symlink_to("../../../etc")
    root = HostRoot(tmp_path)

    assert root.path("/var/run/x") == tmp_path / "run/x"
    assert root.path("/var/run") == tmp_path / "run"
    assert root.path("/up") == root.path("/../etc") == tmp_path / "etc"
    assert root.path("/..") == tmp_path


def test_link_that_works_as_it_is_can_still_be_read(tmp_path):
    (tmp_path / "driver").symlink_to("drivers/nvme")
    assert HostRoot(tmp_path).path("/driver").readlink().name == "nvme"


def test_loop_is_an_error(tmp_path):
    (tmp_path / "a").symlink_to("/a")
    with pytest.raises(OSError, match="symbolic links"):
        HostRoot(tmp_path).resolve("/a")

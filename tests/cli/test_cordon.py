import json

from tests.boards import NAME, ONE, Boards, board


async def test_cordon_names_the_holder_and_status_shows_the_reason(node, devlet):
    await node.start_agent(Boards([board("b0")]).entry())
    await node.run_pod("web", limits=ONE)
    root = f"--host-root={node.folder}"

    cordoned = await devlet("cordon", root, NAME, "b0", "--reason", "[red]fan\x1b[2J")

    assert (cordoned.status, "default/web" in cordoned.out) == (0, True)
    assert r"[red]fan\x1b[2J" in (await devlet("status", root)).out
    reply = json.loads((await devlet("uncordon", root, NAME, "b0", "-o", "json")).out)
    assert (reply["changed"], reply["device"]["cordons"]) == (True, [])


async def test_reason_that_is_too_long_is_bad_usage(devlet, tmp_path):
    finished = await devlet("cordon", f"--host-root={tmp_path}", NAME, "b0", "--reason", "x" * 201)
    assert (finished.status, "--reason" in finished.err) == (2, True)

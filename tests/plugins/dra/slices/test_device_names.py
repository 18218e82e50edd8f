from devlet import Edits
from tests.boards import NAME, Boards, board, by_id


async def test_claim_gets_a_device_by_its_dra_name_and_holds_it_when_that_changes(node):
    boards = Boards([board("b0", dra_name="first"), board("b1", dra_name="second")])
    await node.start_agent(boards.entry())
    await node.until(lambda: node.published(NAME).keys() == {"first", "second"})
    await node.run_pod(claims=[node.claim(by_id("b0"))])
    assert boards.history() == ["prepare b0"]

    boards.change("b0", dra_name="third")
    boards.change("b1", dra_name="fourth")
    await node.until(lambda: "fourth" in node.published(NAME))
    assert "third" not in node.published(NAME)


async def test_second_device_with_one_dra_name_is_left_out(node):
    boards = Boards([board(id, dra_name=name, edits=Edits()) for id, name in (("b0", "x"), ("b1", "x"), ("b2", "y"))])
    await node.start_agent(boards.entry())
    await node.until(lambda: node.published(NAME).keys() == {"x", "y"})
    assert node.published(NAME)["x"]["attributes"]["id"] == {"string": "b0"}

"""The ledger's stored form can be read and written by older and newer releases."""

import contextlib
import json
import shutil
import zlib
from dataclasses import dataclass, fields
from types import MappingProxyType

import pytest

import devlet
from devlet.core import database
from devlet.core.database import LedgerError
from devlet.core.record import DevicePluginDetails, DraDetails, Record, encode, from_fields, to_fields
from tests.boards import APIS, Boards, board, is_offered, run_by
from tests.core.ledger_files import SAMPLE, content, copies, folder_of, hold, opened, sql
from tests.core.ledgers import (
    format_1,
    format_1_mode,
    format_1_owners,
    format_1_sandboxes,
    format_1_subrequest,
    format_2,
    format_2_attributes,
    format_2_cdi,
)


@pytest.fixture
def newer_release(monkeypatch):
    @contextlib.contextmanager
    def running(script):
        with monkeypatch.context() as patch:
            patch.setattr(database, "MIGRATIONS", [*database.MIGRATIONS, script])
            yield

    return running


def test_sample_of_format_1_opens_whole(sample):
    assert zlib.crc32(SAMPLE.read_bytes()) == 0x262EFD8D, "a sample never changes"
    with opened(sample) as ledger:
        assert content(ledger) == format_1.RECORDS
        assert list(ledger.records["dra-prepared"].slots) == ["c2", "b0-0-5d41402a"]
        assert (ledger.quarantined, ledger.lost, ledger.complete) == (format_1.QUARANTINED, None, True)
        assert {record.id for record in ledger.holders("b0")} == {"dra-prepared", "dp-started"}
        assert [record.id for record in ledger.holders("c2")] == ["dra-prepared"]
    with opened(sample, "boot-2") as ledger:
        assert (content(ledger), ledger.quarantined) == (format_1.RECORDS, format_1.QUARANTINED_IN_EVERY_BOOT)
    assert copies(sample) == []


def test_sample_with_sandboxes_opens_whole_and_is_written_back_whole(tmp_path):
    stored = SAMPLE.with_name("format-1-sandboxes.db").read_bytes()
    assert zlib.crc32(stored) == 0xBDAFAF56, "a sample never changes"
    (tmp_path / "ledger.db").write_bytes(stored)
    for _ in range(2):
        with opened(tmp_path) as ledger:
            for id, values in format_1_sandboxes.RECORDS.items():
                assert {name: to_fields(ledger.records[id])[name] for name in values} == values
            ledger.save(*ledger.records.values()).result()


def test_sample_with_hardware_names_and_a_lost_ledger_opens_whole(tmp_path):
    shutil.copy(SAMPLE.with_name("format-1-owners.db"), tmp_path / "ledger.db")
    seen = format_1_owners.SEEN_SINCE_LOSS
    with opened(tmp_path) as ledger:
        assert (ledger.records["dp-owner"].devices, set(ledger.quarantined)) == ((format_1_owners.DEVICE,), {seen})
        ledger.clear(seen, ())
        ledger.doubt_unseen([seen, "new"])
        assert set(ledger.quarantined) == {"new"}


def test_sample_with_a_subrequest_opens_whole(tmp_path):
    shutil.copy(SAMPLE.with_name("format-1-subrequest.db"), tmp_path / "ledger.db")
    with opened(tmp_path) as ledger:
        assert ledger.records["dra-chosen"].dra == format_1_subrequest.DETAILS


def test_sample_of_format_2_opens_whole_in_any_boot_and_for_a_reader_of_format_1(tmp_path, monkeypatch):
    shutil.copy(SAMPLE.with_name("format-2.db"), tmp_path / "ledger.db")
    with monkeypatch.context() as patch:
        patch.setattr(database, "MIGRATIONS", database.MIGRATIONS[:1])
        with opened(tmp_path) as ledger:
            hold(ledger, "a")
    with opened(tmp_path, "boot-2") as ledger:
        assert (ledger.cordons, list(ledger.records), ledger.lost) == (format_2.CORDONS, ["a"], None)


def test_sample_with_a_mode_opens_whole(tmp_path):
    shutil.copy(SAMPLE.with_name("format-1-mode.db"), tmp_path / "ledger.db")
    with opened(tmp_path) as ledger:
        assert ledger.records["dp-mode"].edits == format_1_mode.EDITS


def test_sample_with_added_attributes_opens_whole(tmp_path):
    shutil.copy(SAMPLE.with_name("format-2-attributes.db"), tmp_path / "ledger.db")
    with opened(tmp_path) as ledger:
        assert ledger.records["dra-added"].dra == format_2_attributes.DETAILS


def test_sample_with_cdi_names_opens_whole(tmp_path):
    shutil.copy(SAMPLE.with_name("format-2-cdi.db"), tmp_path / "ledger.db")
    with opened(tmp_path) as ledger:
        assert ledger.records["dra-cdi"].devices[0].edits == format_2_cdi.EDITS


def test_every_field_is_written_so_that_format_1_readers_find_it(sample, tmp_path_factory):
    folder = tmp_path_factory.mktemp("new")
    with opened(folder) as ledger:
        for id, values in format_1.RECORDS.items():
            ledger.add(from_fields({"id": id, **values}))
        ledger.save(*ledger.records.values()).result()

    def includes(new, old):
        if isinstance(old, dict):
            return all(key in new and includes(new[key], value) for key, value in old.items())
        return len(new) == len(old) and all(map(includes, new, old)) if isinstance(old, list) else new == old

    old, new = ({id: json.loads(b) for id, b in sql(f, "SELECT id, body FROM allocations")} for f in (sample, folder))
    assert includes(new, old)
    declared = {field.name for kind in (Record, DraDetails, DevicePluginDetails) for field in fields(kind)}
    assert new["dp-begun"].keys() == declared - {"foreign", "dra", "device_plugin"}


def test_subclasses_and_mappings_of_a_driver_can_be_stored(tmp_path):
    @dataclass(frozen=True)
    class Board(devlet.Device):
        handle: object = None

    edits = devlet.Edits(oci_hooks=[devlet.OciHook("prestart", ["/hook"], env=MappingProxyType({"A": "1"}))])
    with opened(tmp_path) as ledger:
        hold(ledger, "a", Board("b0", "board", edits=edits, handle=object()))
    with opened(tmp_path) as ledger:
        assert ledger.records["a"].devices == (devlet.Device("b0", "board", edits=edits),)


def test_migration_runs_once_and_keeps_everything(sample, newer_release):
    with newer_release("CREATE TABLE ports AS SELECT id FROM allocations"):
        for _ in range(2):
            with opened(sample) as ledger:
                assert (content(ledger), ledger.quarantined) == (format_1.RECORDS, format_1.QUARANTINED)
        assert sql(sample, "PRAGMA user_version") == [(len(database.MIGRATIONS),)]
    assert sql(sample, "SELECT count(*) FROM ports") == [(len(format_1.RECORDS),)]


def test_migration_that_fails_changes_nothing(sample, newer_release):
    with newer_release("DELETE FROM allocations; SELECT * FROM nowhere"), pytest.raises(LedgerError, match="nowhere"):
        opened(sample)
    with opened(sample) as ledger:
        assert content(ledger) == format_1.RECORDS


def test_ledger_that_needs_a_newer_release_is_refused_and_left_alone(sample, newer_release):
    oldest = len(database.MIGRATIONS) + 1
    with newer_release(f"UPDATE meta SET value = {oldest} WHERE key = 'oldest_reader'"), opened(sample):
        pass
    before = (sample / "ledger.db").read_bytes()

    with pytest.raises(LedgerError, match=rf"ledger\.db.*format {oldest}\b"):
        opened(sample)

    assert ((sample / "ledger.db").read_bytes(), copies(sample)) == (before, [])


def add_future_fields(folder):
    for id, body in sql(folder, "SELECT id, body FROM allocations"):
        stored = json.loads(body)
        stored["leases"] = [{"id": "s1"}]
        stored["devices"][0]["wiring"] = [["slices", 2]]
        body = json.dumps(stored).encode()
        sql(folder, "UPDATE allocations SET body = ?, crc = ? WHERE id = ?", body, zlib.crc32(body), id)


def test_what_a_newer_release_added_is_still_there_after_an_older_one_has_written(sample, newer_release):
    with newer_release("ALTER TABLE allocations ADD COLUMN port DEFAULT 0; UPDATE allocations SET port = 7"):
        opened(sample).thing.close()
    add_future_fields(sample)

    with opened(sample) as ledger:
        assert content(ledger) == format_1.RECORDS
        ledger.save_state(ledger.records["dp-begun"], {}, {"new": 1}).result()

    [(body, port)] = sql(sample, "SELECT body, port FROM allocations WHERE id = 'dp-begun'")
    stored = json.loads(body)
    assert (stored["state"], port) == ({"new": 1}, 7)
    assert (stored["leases"], stored["devices"][0]["wiring"]) == ([{"id": "s1"}], [["slices", 2]])


@pytest.mark.parametrize("api", APIS)
async def test_pod_lives_through_an_upgrade_and_a_rollback(node, api, newer_release):
    boards = Boards([board("b0")], on_prepare=lambda allocation: allocation.state.update(was="nvme"))
    await node.start_agent(boards.entry())
    pod = await run_by(node, api)
    await node.stop_agent()
    with newer_release("ALTER TABLE allocations ADD COLUMN port DEFAULT 0; CREATE TABLE ports (id)"):
        await node.start_agent(boards.entry())
        await node.stop_agent()
    add_future_fields(folder_of(node))

    await node.start_agent(boards.entry())
    await node.restart_container(pod)
    await node.delete_pod(pod)

    await node.until(lambda: boards.history() == ["prepare b0", "release b0"] and all(is_offered(node)))
    assert boards.allocations("release")[0].state == {"was": "nvme"}
    assert copies(folder_of(node)) == []


def test_stored_keys_keep_their_order():
    keys = """
        id api slots devices params set_by_claim state claim request admin resource pod pod_uids consumed pod_claim
        has_metadata begun_boot prepared_boot edits answered started reports reported attachments releasing
        release_error subrequest added_attributes
    """
    assert list(json.loads(encode(Record(id="a", api="dra", slots={})))) == keys.split()

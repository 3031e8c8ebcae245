import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

from deadlockguard._history import database, writer
from deadlockguard._history.store import save, store_incidents
from deadlockguard._model.incident import Step
from deadlockguard.errors import GuardError
from tests.incidents.samples import deadlock, everywhere, fill, stall, stored


def execute(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def saved(*incidents):
    for incident in incidents:
        save(incident)
    return writer.current().flush(30)


@pytest.mark.parametrize("text", ["plain", "'); DROP TABLE incidents;--", '日本語\0\n\ud800"\\'])
def test_an_incident_comes_back_whole(path, text):
    store_incidents(path)
    incident = everywhere(text)
    assert saved(incident)
    assert [found.to_dict() for found in stored(path)] == [incident.to_dict()]


def test_a_later_step_replaces_the_earlier_record(path):
    store_incidents(path)
    incident = stall()
    assert saved(incident)
    incident.steps.append(Step("fallback"))
    assert saved(incident)
    assert [found.action for found in stored(path)] == ["fallback"]
    assert [row.action for row in database.read_rows(str(path))] == ["fallback"]


def test_the_variable_is_read_at_each_incident_and_code_wins_over_it(path, monkeypatch):
    chosen = path.with_name("chosen.db")
    save(stall("unasked"))
    monkeypatch.setenv("DEADLOCKGUARD_STORE", str(path))
    save(stall("before"))
    store_incidents(chosen)
    save(stall("during"))
    store_incidents(None)
    assert saved(stall("after"))
    assert [found.chain for found in stored(path)] == [["before"], ["after"]]
    assert [found.chain for found in stored(chosen)] == [["during"]]


def test_a_relative_path_is_fixed_when_it_is_chosen(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    store_incidents("new folder/what?#%20.db")
    monkeypatch.chdir("new folder")
    assert saved(stall())
    assert len(stored(path.parent / "new folder/what?#%20.db")) == 1


def test_a_store_that_is_deleted_is_made_afresh(path):
    store_incidents(path)
    assert saved(stall("old"))
    path.unlink()
    assert saved(stall("new"))
    assert [found.chain for found in stored(path)] == [["new"]]


def test_the_oldest_incidents_make_room(path):
    store_incidents(path, max_bytes=100_000)
    for batch in range(50):
        assert saved(*(stall(str(batch * 20 + i)) for i in range(20)))
    kept = [int(found.chain[0]) for found in stored(path)]
    assert len(kept) > 100
    assert kept == list(range(1000 - len(kept), 1000))
    assert path.stat().st_size < 130_000


@pytest.mark.parametrize(("name", "size", "cause"), [("", 10**6, "empty"), ("a", 5, "at least")])
def test_bad_settings_are_refused(name, size, cause):
    with pytest.raises(ValueError, match=cause):
        store_incidents(name, max_bytes=size)


def newer(path):
    fill(path, [stall()])
    execute(path, "PRAGMA user_version = 3")
    return "format 3.*Upgrade"


def foreign(path):
    execute(path, "PRAGMA user_version = 1; CREATE TABLE incidents (id)")
    return "not a deadlockguard store"


def foreign_with_a_log(path):
    execute(path, "PRAGMA journal_mode = WAL; CREATE TABLE checkpoints (id)")
    return "not a deadlockguard store"


def not_a_database(path):
    path.write_text("Notes that someone wants to keep.\n")
    return "not a deadlockguard store"


@pytest.mark.parametrize("make", [newer, foreign, foreign_with_a_log, not_a_database])
def test_any_other_file_is_refused_and_left_untouched(path, make, monkeypatch, caplog, report):
    refusal = make(path)
    before = path.read_bytes()
    with pytest.raises(GuardError, match=refusal):
        store_incidents(path)
    monkeypatch.setenv("DEADLOCKGUARD_STORE", str(path))
    assert saved(stall(), stall()) and saved(stall())
    assert ["left untouched" in message for message in caplog.messages] == [True]
    assert "left untouched" in report(path, status=2)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_format_1_is_read_and_added_to(path, report):
    execute(path, Path(__file__).with_name("format_1.sql").read_text("utf-8"))
    store_incidents(path)
    assert saved(stall("new"))
    old, quiet, new = stored(path)
    assert old.to_dict() == deadlock().to_dict() | {"id": "00000000000000a1"}
    assert (quiet.action, new.chain) == ("reported", ["new"])
    assert "3 incidents with 3 causes cost 10.0 min" in report(path)


def test_what_a_locked_file_held_up_is_written_once_it_is_free(path):
    store_incidents(path)
    with closing(sqlite3.connect(path)) as db:
        db.execute("BEGIN EXCLUSIVE")
        save(stall())
        save(stall())
        assert not writer.current().flush(0.3)
    assert writer.current().flush(30)
    assert len(stored(path)) == 2


def test_a_path_that_cannot_be_written_warns_once_and_is_tried_again(path, caplog):
    path.write_text("a file where the folder should be")
    store_incidents(path / "inner.db")
    assert not saved(stall())
    assert not saved(stall())
    assert ["cannot be stored" in message for message in caplog.messages] == [True]
    path.unlink()
    assert writer.current().flush(30)
    assert len(stored(path / "inner.db")) == 2


def test_a_hung_disk_blocks_nobody_and_the_backlog_is_bounded(path, monkeypatch, caplog):
    store_incidents(path)
    entered, released, write = threading.Event(), threading.Event(), database.write

    def hang(*arguments):
        entered.set()
        released.wait()
        write(*arguments)

    monkeypatch.setattr(database, "write", hang)
    monkeypatch.setattr(writer, "_MOST_WAITING", 10)
    save(stall())
    entered.wait()
    for _ in range(100):
        save(stall())
    released.set()
    assert writer.current().flush(30)
    assert len(stored(path)) == 11
    assert "Some incidents were not stored" in caplog.text


def test_incidents_from_many_threads_are_all_kept(path):
    store_incidents(path)
    threads = [
        threading.Thread(target=lambda: [save(deadlock()) for _ in range(200)]) for _ in range(8)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert writer.current().flush(30)
    assert len(stored(path)) == 1600

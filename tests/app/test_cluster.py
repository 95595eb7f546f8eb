import os
import signal
import stat
import subprocess
import sys

import psutil
import pytest
from sqlalchemy import NullPool, text

from app.cluster import Cluster, database, lower_priority
from app.settings import Settings
from app.store.database import connect
from learner.errors import InvalidInput
from loadtest.service import is_alive, wait_for

HOLDER = """
import sys
from app.cluster import database
from app.settings import Settings
with database(Settings(data_dir=sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Below a folder that only its owner may enter, at a path too long for a socket and awkward to quote."""
    closed = tmp_path_factory.mktemp("closed")
    closed.chmod(0o700)
    yield Settings(data_dir=closed / "Ünï, it's 100% & more" / ("long" * 25))
    assert stat.S_IMODE(closed.stat().st_mode) == 0o700


def ask(url, statement):
    with connect(url, poolclass=NullPool).begin() as connection:
        result = connection.execute(text(statement))
        return result.scalar() if result.returns_rows else None


def hold(settings):
    """Another process that uses the cluster until its input is closed."""
    command = [sys.executable, "-c", HOLDER, settings.data_dir]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def is_running(settings):
    return (Cluster(settings.data_dir).folder / "postmaster.pid").exists()


def test_commands_that_start_together_share_one_cluster_and_the_last_stops_it(settings):
    first, second = hold(settings), hold(settings)
    with database(settings) as url:
        assert first.stdout.readline() == second.stdout.readline() == b"\n"
        first.communicate()
        assert ask(url, "SELECT 1") == 1
    assert is_running(settings)
    second.communicate()
    assert (first.returncode, second.returncode) == (0, 0)
    assert not is_running(settings)


def test_it_is_private_and_durable(settings):
    with database(settings) as url:
        shown = {name: ask(url, f"SHOW {name}") for name in ("listen_addresses", "fsync", "synchronous_commit")}
    folder = Cluster(settings.data_dir).folder.stat()
    assert shown == {"listen_addresses": "", "fsync": "on", "synchronous_commit": "on"}
    assert stat.S_IMODE(folder.st_mode) == 0o700
    assert folder.st_uid != 0


def test_a_cluster_left_by_a_killed_command_is_taken_over(settings):
    with hold(settings) as holder:
        holder.stdout.readline()
        holder.kill()
    orphan = Cluster(settings.data_dir).pid
    with database(settings):
        assert Cluster(settings.data_dir).pid == orphan
    assert not is_running(settings)


def test_a_killed_cluster_recovers_what_was_committed(settings):
    with database(settings) as url:
        ask(url, "CREATE TABLE kept AS SELECT 7")
        pid = Cluster(settings.data_dir).pid
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: not is_alive(pid))
    with database(settings) as url:
        assert ask(url, "SELECT * FROM kept") == 7


def test_a_lock_file_emptied_by_a_power_cut_does_not_block_the_start(settings):
    with database(settings):
        pass
    (Cluster(settings.data_dir).folder / "postmaster.pid").touch()
    with database(settings) as url:
        assert ask(url, "SELECT 1") == 1


def test_a_lock_file_whose_process_id_was_taken_does_not_block_the_start(settings):
    folder = Cluster(settings.data_dir).folder
    with database(settings):
        locks = {lock: lock.read_text() for lock in (folder / "postmaster.pid", folder / ".s.PGSQL.5432.lock")}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=folder.stat().st_uid) as other:
        for lock, lines in locks.items():
            lock.write_text("\n".join([str(other.pid), *lines.split("\n")[1:]]))
        with database(settings) as url:
            assert ask(url, "SELECT 1") == 1
        assert other.poll() is None


def test_a_cluster_of_a_version_that_is_gone_is_left_alone(tmp_path):
    (tmp_path / "postgres").mkdir()
    (tmp_path / "postgres" / "PG_VERSION").write_text("99\n")
    with (
        pytest.raises(InvalidInput, match="PostgreSQL 99, which is not installed"),
        database(Settings(data_dir=tmp_path)),
    ):
        pass
    assert os.listdir(tmp_path / "postgres") == ["PG_VERSION"]


def test_a_given_url_makes_no_files(tmp_path, database_url):
    with database(Settings(data_dir=tmp_path / "data", database_url=database_url)) as url:
        assert url == database_url
    assert not os.listdir(tmp_path)


def test_only_the_learners_queries_run_at_a_lower_priority(settings):
    with database(settings) as url:
        usual, lowered = connect(url, poolclass=NullPool), connect(url, poolclass=NullPool)
        lower_priority(lowered, 3)
        with usual.connect() as first, lowered.connect() as second:
            backends = [psutil.Process(each.scalar(text("SELECT pg_backend_pid()"))) for each in (first, second)]
            assert [backend.nice() for backend in backends] == [os.nice(0), min(os.nice(0) + 3, 19)]

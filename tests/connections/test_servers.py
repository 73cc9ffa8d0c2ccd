import psycopg
import pytest

from tests.servers import or_skip, run_postgres, run_redis


def test_postgres_recovers_from_a_crash_on_the_same_port():
    with or_skip(run_postgres(fsync=True)) as server:
        with psycopg.connect(server.url) as connection:
            connection.execute("CREATE TABLE kept AS SELECT current_setting('fsync')")
        server.crash()
        with pytest.raises(psycopg.OperationalError):
            psycopg.connect(server.url)
        server.start()
        with psycopg.connect(server.url) as connection:
            assert connection.execute("SELECT * FROM kept").fetchall() == [("on",)]
        assert "automatic recovery" in (server.folder / "server.log").read_text()


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_a_missing_server_skips_unless_servers_are_required(monkeypatch, tmp_path, required, outcome):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("STORMSAIL_REQUIRE_SERVERS", required)
    with pytest.raises(outcome, match="apt-get install redis-server"), or_skip(run_redis()):
        pass

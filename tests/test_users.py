"""Named keys, and the log."""

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from support.corpus import distinct
from support.processes import UMEKOMI_SERVER, free_port, suspended, wait_for, workers
from support.reference import assert_same
from umekomi import AuthError, BertClient, InputError
from umekomi_shared.addresses import Address

RELEASED = Path(__file__).parent / "support/release-0.1.0"
SECRET_TEXT = "社外秘の文章"


def key(*flags):
    return subprocess.run([UMEKOMI_SERVER, "key", *map(str, flags)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def team(tiny, tmp_path_factory):
    """A server that began with a key file of release 0.1.0."""
    folder, port, http_port = tmp_path_factory.mktemp("team"), free_port(), free_port()
    Path(shutil.copy(RELEASED / "key", folder)).chmod(0o600)
    config, log = folder / "umekomi.toml", folder / "log"
    config.write_text(
        f'host = "127.0.0.1"\nport = {port}\nhttp-port = {http_port}\nauth = true\nkey-file = "key"\n'
        f'log-format = "json"\nlog-usage-seconds = 1\n[models.embed]\nmodel = "{tiny.folder}"\nprecision = "float32"'
    )

    def printed(*flags):
        return key("--config", config, *flags).stdout.strip()

    def add(user):
        """Its client, and its client for HTTP."""
        address, headers = printed("--user", user), {"Authorization": f"Bearer {printed('--user', user, '--http')}"}
        http = clients.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{http_port}", headers=headers, timeout=60)
        )
        wait_for(lambda: http.get("/v1/models").is_success, 5)
        return clients.enter_context(BertClient(address)), http

    def logged(words):
        lines = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
        return [line for line in lines if words in line["message"]]

    command = [UMEKOMI_SERVER, "serve", "--config", config]
    with log.open("w") as file, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=file) as process:
        try:
            assert b"is ready" in process.stdout.readline()
            with contextlib.ExitStack() as clients:
                yield SimpleNamespace(
                    pid=process.pid, port=port, folder=folder, printed=printed, add=add, logged=logged
                )
        finally:
            process.send_signal(signal.SIGINT)


def test_a_new_user_gets_in_with_no_restart_and_the_old_shared_key_still_works(tiny, team):
    client, _ = team.add("田中")
    old = json.loads((RELEASED / "expected.json").read_bytes())
    with BertClient(old["connection_string"].replace(":5550", f":{team.port}")) as shared:
        assert_same([client.encode("猫"), shared.encode("猫")], tiny.expected(["猫"] * 2))
    assert team.printed("--http") == old["bearer_key"]
    assert {"shared", "田中"} <= set(team.printed("--list").split())


def test_a_revoked_key_stops_working_on_open_connections_and_stays_dead_when_its_name_is_used_again(team):
    (client, http), (other, _) = team.add("sato"), team.add("suzuki")
    address, stream = team.printed("--user", "sato"), client.stream(itertools.repeat("猫"))
    next(stream)
    with ThreadPoolExecutor() as pool, suspended(workers(other, "model")[0]["pid"]):
        waiting = pool.submit(client.encode, "猫"), pool.submit(http.post, "/api/encode", json={"texts": "猫"})
        wait_for(lambda: other.status()["queues"]["clients"] >= 2)
        team.printed("--revoke", "sato")
        assert isinstance(waiting[0].exception(30), AuthError) and waiting[1].result(30).status_code == 401
    team.add("sato")[0].encode("猫")
    for call in (lambda: list(stream), client.status, BertClient(address).status):
        with pytest.raises(AuthError):
            call()
    assert http.get("/api/status").status_code == 401 and other.encode("猫").shape == (64,)
    assert team.logged("keys revoked: sato") and team.logged("refused a revoked key")


def test_load_is_counted_for_the_keys_user_whatever_the_connection_or_the_user_field(team):
    client, http = team.add("ito")
    client.encode(distinct(30))
    for name in ("suzuki", "ito 2"):
        http.post("/api/encode", json={"texts": ["猫", "犬"], "user": name})
    assert http.get("/api/status?model=other").status_code == 404
    assert http.post("/api/encode", json={"texts": "猫", "pooling_layer": 99}).status_code == 400
    wait_for(lambda: any(user["name"] == "ito" and user["totals"]["errors"] == 2 for user in client.status()["users"]))
    status = client.status()
    assert "(anyone)" not in [user["name"] for user in status["users"]]
    (totals,) = [user["totals"] for user in status["users"] if user["name"] == "ito"]
    assert totals["texts"] == 34 and totals["device_seconds"] > 0
    assert 0 < status["periods"]["per_second_seconds"] <= status["periods"]["totals_seconds"]
    assert 'umekomi_user_texts_total{user="ito"} 34.0' in http.get("/metrics").text
    wait_for(lambda: sum(line["usage"].get("ito", {}).get("texts", 0) for line in team.logged("use in the last")) == 34)


def test_the_log_has_refusals_failures_restarts_and_reloads_but_no_text_or_key(team, tmp_path):
    client, http = team.add("kato")
    right = Address.parse(team.printed("--user", "kato"))
    stranger = Address.parse(key("--key-file", tmp_path / "key", "--host", "127.0.0.1").stdout)
    for wrong in (stranger.key, right.key[:32] + stranger.key[32:]):
        with pytest.raises(AuthError):
            BertClient(dataclasses.replace(right, key=wrong).connection_string, connect_timeout=30).encode(SECRET_TEXT)
    http.post("/api/encode", json={"texts": SECRET_TEXT}, headers={"Authorization": "Bearer guess0123"})
    http.post("/api/encode", json={"texts": SECRET_TEXT, "model": SECRET_TEXT})
    with pytest.raises(InputError, match=SECRET_TEXT):
        client.encode(SECRET_TEXT, prompt_name=SECRET_TEXT)
    psutil.Process(workers(client, "tokenizer")[0]["pid"]).kill()
    os.kill(team.pid, signal.SIGHUP)
    for words in (
        "has no key, or another server's",
        "refused a key that is no user's, from 127.0.0.1",
        "refused an HTTP request with a key that is no user's, from 127.0.0.1",
        "a request of kato to no model over HTTP failed: UnknownModelError",
        "a request of kato to embed over ZeroMQ failed: InputError",
        "starting a new tokenizer worker of embed",
        "reloaded: no model has changed",
    ):
        wait_for(lambda words=words: team.logged(words))
    whole = json.dumps(team.logged(""), ensure_ascii=False)
    for secret in (SECRET_TEXT, "guess0123", right.connection_string[60:90], http.headers["authorization"][-20:]):
        assert secret not in whole


def test_a_flood_of_failures_does_not_flood_the_log(team):
    _, http = team.add("noisy")
    for _ in range(500):
        http.post("/api/encode", content=b"{")
    assert 0 < len(team.logged("a request of noisy")) < 200


def test_a_damaged_key_file_leaves_the_users_as_they_were_and_is_reported(team):
    client, _ = team.add("mori")
    whole = (team.folder / "key").read_bytes()
    (team.folder / "key").write_bytes(whole[:50])
    assert "is not a umekomi key" in wait_for(lambda: client.status()["key_file_error"])
    (team.folder / "key").write_bytes(whole)
    wait_for(lambda: not client.status()["key_file_error"])


def test_after_the_file_is_made_anew_old_keys_work_until_the_restart_but_can_be_revoked(team):
    (client, _), (_, http), whole = team.add("abe"), team.add("ota"), (team.folder / "key").read_bytes()
    team.printed("--replace")
    team.printed("--revoke", "ota")
    wait_for(lambda: http.get("/v1/models").status_code == 401)
    assert "restart the server" in client.status()["key_file_error"]
    (team.folder / "key").write_bytes(whole)


def test_key_says_which_file_it_read_or_made_and_makes_none_to_list_or_revoke(tmp_path):
    file = tmp_path / "keys/key"
    for flags in (["--list"], ["--revoke", "a"], ["--user", "a b"]):
        assert key("--key-file", file, *flags).returncode == 1 and not file.exists()
    made, read = (key("--key-file", file, "--user", "a") for _ in range(2))
    assert f"made the new file {file}" in made.stderr and f"read the key of a from {file}" in read.stderr
    assert made.stdout == read.stdout != key("--key-file", file, "--user", "a", "--replace").stdout
    assert "has no user 'b'; it has a" in key("--key-file", file, "--revoke", "b").stderr


def test_changes_at_the_same_time_are_all_kept_and_the_file_keeps_its_owner(tmp_path):
    file, owner = tmp_path / "key", os.geteuid() or 1234
    key("--key-file", file)
    os.chown(file, owner, -1)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: key("--key-file", file, "--user", name), "abcdef"))
    assert sorted(key("--key-file", file, "--list").stdout.split()) == [*"abcdef", "shared"]
    assert (file.stat().st_uid, file.stat().st_mode & 0o777) == (owner, 0o600)


def test_health_finds_the_server_by_its_configuration_and_needs_no_key(team):
    def health(*flags):
        return subprocess.run([UMEKOMI_SERVER, "health", "--config", team.folder / "umekomi.toml", *flags]).returncode

    config = (team.folder / "umekomi.toml").read_text()
    (team.folder / "umekomi.toml").write_text(f"typo = 1\n{config}\nnot even TOML")
    wait_for(lambda: health() == 0)
    (team.folder / "umekomi.toml").write_text(config)
    assert health("--http-port", str(free_port())) == 1

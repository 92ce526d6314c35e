"""Keys and encryption. `auth=True` turns on, on loopback, what any other address turns on by itself."""

import dataclasses
import socket
import stat
import subprocess
import threading

import psutil
import pytest

from support.processes import UMEKOMI_SERVER
from support.reference import assert_same
from umekomi import AuthError, BertClient, InputError, SetupError
from umekomi_server import Server
from umekomi_server.serving.keys import KeyFile
from umekomi_server.settings import ServerSettings
from umekomi_server.text.normalize import widen
from umekomi_shared.addresses import Address


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    return tmp_path_factory.mktemp("keys") / "umekomi" / "key"


@pytest.fixture(scope="module")
def locked(tiny, key_file):
    with Server(tiny.folder, precision="float32", auth=True, key_file=key_file) as server:
        yield server


def printed_key(key_file, *flags):
    return subprocess.check_output([UMEKOMI_SERVER, "key", "--key-file", key_file, *flags], text=True).strip()


@pytest.mark.parametrize(
    ("host", "needs_key"),
    [("127.0.0.1", False), ("localhost", False), ("::1", False), ("0.0.0.0", True), ("::", True), ("gpu-box", True)],
)
def test_any_address_but_loopback_needs_the_key_unless_told_otherwise(host, needs_key):
    assert ServerSettings(host=host).needs_key == needs_key
    assert not ServerSettings(host=host, no_auth=True).needs_key


def test_the_one_string_that_key_prints_is_all_that_a_client_needs(tiny, locked, key_file):
    string = printed_key(key_file, "--host", "127.0.0.1", "--port", str(Address.parse(locked.address).port))
    with BertClient(string) as client:
        assert_same(client.encode(["猫"]), tiny.expected(["猫"]))
        shown = str(client.status()) + repr(client)
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    assert string[:40] not in shown
    assert locked.bearer_key == printed_key(key_file, "--http")
    assert locked.bearer_key not in shown


def test_a_wrong_or_missing_key_is_a_clear_error(locked, server, tmp_path):
    right, other = Address.parse(locked.address), KeyFile(tmp_path / "other").read_or_make().credentials("shared")
    wrong = [dataclasses.replace(right, key=key) for key in (b"", other, right.key[:32] + other[32:])]
    for address in [*wrong, dataclasses.replace(Address.parse(server.address), key=other)]:
        with pytest.raises(AuthError, match="umekomi-server key"):
            BertClient(address.connection_string, connect_timeout=30).encode("猫")


def test_the_key_is_kept_until_it_is_replaced_and_must_stay_private(tmp_path):
    first = printed_key(tmp_path / "key")
    assert printed_key(tmp_path / "key") == first != printed_key(tmp_path / "key", "--replace")
    (tmp_path / "key").chmod(0o644)
    with pytest.raises(SetupError, match="other users can read"):
        KeyFile(tmp_path / "key").read_or_make()


def overheard(address, text):
    """What a relay between a client and the server sees."""
    target, seen = Address.parse(address), []

    def relay(source, sink):
        with source.dup() as own:
            while data := own.recv(65536):
                seen.append(data)
                sink.sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = BertClient(dataclasses.replace(target, port=listener.getsockname()[1]).connection_string)
        call = threading.Thread(target=client.tokenize, args=[text])
        call.start()
        with listener.accept()[0] as near, socket.create_connection((target.host, target.port)) as far:
            for ends in ((near, far), (far, near)):
                threading.Thread(target=relay, args=ends, daemon=True).start()
            call.join()
            client.close()
            far.shutdown(socket.SHUT_RDWR)
    return b"".join(seen)


def test_no_text_crosses_the_wire_in_plain(locked, server):
    assert "図書館".encode() in overheard(server.address, "図書館")
    assert "図書館".encode() not in overheard(locked.address, "図書館")


def test_only_the_public_port_can_be_connected_to(locked):
    front = psutil.Process(locked.pid)
    sockets = [
        found for process in (front, *front.children(recursive=True)) for found in process.net_connections("all")
    ]
    named = {found.laddr for found in sockets if found.laddr and "@cuda-" not in str(found.laddr)}  # NVIDIA's own
    assert named == {("127.0.0.1", Address.parse(locked.address).port)}


@pytest.mark.parametrize(
    "form", ["{}＠box:5550", "{}", "{}box:5550", "{} box", "box:5550@{}", "box@{}:5550", "{}%40box", "{}@box：5550"]
)
def test_a_mistyped_address_never_shows_its_key(tmp_path, form):
    key = KeyFile(tmp_path / "key").read_or_make()
    for secret in (
        Address("box", 1, key.credentials("shared")).connection_string.partition("@")[0],
        key.bearer("shared"),
    ):
        for typed in (secret, f"{secret[:30]}\n{secret[30:]}", widen(secret)):
            with pytest.raises(InputError) as raised:
                BertClient(form.format(typed))
            assert not any(typed[at : at + 12] in str(raised.value) for at in range(len(typed) - 11))


def test_with_no_home_the_key_asks_for_a_place(monkeypatch):
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("os.getuid", lambda: 1_999_999_999)  # who is in no passwd file
    with pytest.raises(SetupError, match="set HOME, or choose a --key-file"):
        KeyFile(ServerSettings.key_file)

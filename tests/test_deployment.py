"""The files under deploy/, and settings from the environment."""

import argparse
import dataclasses
import importlib.metadata
import itertools
import os
import shutil
import signal
import subprocess
from pathlib import Path

import httpx
import pytest

from support.corpus import again, distinct
from support.processes import UMEKOMI, UMEKOMI_SERVER, free_port
from support.reference import assert_same
from umekomi import BertClient, SetupError
from umekomi_server import Server
from umekomi_server.cli.settings_flags import add_flags, given_flags, given_variables
from umekomi_server.processes.machine import cpu_quotas
from umekomi_server.settings import ServedModelSettings, ServerSettings
from umekomi_shared.addresses import Address

DEPLOY = Path(__file__).parent.parent / "deploy"


@pytest.mark.skipif(not shutil.which("haproxy"), reason="needs haproxy")
def test_behind_haproxy_a_server_is_killed_under_load_and_no_client_notices(tiny, tmp_path):
    settings = {"precision": "float32", "auth": True, "key_file": tmp_path / "key", "http_port": 0}
    texts, port = distinct(700), free_port()
    with Server(tiny.folder, **settings) as first, Server(tiny.folder, **settings) as second:
        environment = {"UMEKOMI_PROXY": f"127.0.0.1:{port}"}
        for name, server in (("FIRST", first), ("SECOND", second)):
            environment[f"UMEKOMI_{name}"] = str(Address.parse(server.address))
            environment[f"UMEKOMI_{name}_HTTP"] = str(httpx.URL(server.http_url).port)
        with subprocess.Popen([shutil.which("haproxy"), "-db", "-f", DEPLOY / "haproxy.cfg"], env=environment) as proxy:
            try:
                address = dataclasses.replace(Address.parse(first.address), port=port).connection_string
                clients = [BertClient(address, connect_timeout=30) for _ in range(4)]
                assert {client.status()["pid"] for client in clients} == {first.pid, second.pid}
                streams = [client.stream(again(texts, 8)) for client in clients]
                begun = [list(itertools.islice(stream, 700)) for stream in streams]
                os.kill(first.pid, signal.SIGKILL)
                assert_same(BertClient(address).encode(texts), tiny.expected(texts))
                for rows, stream in zip(begun, streams):
                    assert_same([*rows, *stream], [tiny.expected(texts)] * 8)
            finally:
                proxy.kill()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(tmp_path):
    unit = (DEPLOY / "umekomi.service").read_text().replace("/opt/umekomi/.venv/bin/umekomi-server", UMEKOMI_SERVER)
    (tmp_path / "umekomi.service").write_text(unit)
    run = subprocess.run(["systemd-analyze", "verify", tmp_path / "umekomi.service"], capture_output=True, text=True)
    assert (run.returncode, "umekomi" in run.stderr) == (0, False)


def given(*flags):
    parser, kinds = argparse.ArgumentParser(), (ServerSettings, ServedModelSettings)
    for kind in kinds:
        add_flags(parser, kind)
    arguments = parser.parse_args(flags)
    return given_variables(arguments, *kinds) | given_flags(arguments, *kinds)


def test_every_flag_has_a_variable_which_the_flag_overrules(monkeypatch):
    names = {field.name for kind in (ServerSettings, ServedModelSettings) for field in dataclasses.fields(kind)}
    for name in names:
        monkeypatch.setenv(f"UMEKOMI_{name.upper()}", "1")
    monkeypatch.setenv("UMEKOMI_POOLING_LAYER", "-2,-1")
    found = given("--port", "7")
    assert set(found) == names
    assert [found[name] for name in ("port", "http_port", "no_auth", "pooling_layer")] == [7, 1, True, [-2, -1]]
    monkeypatch.setenv("UMEKOMI_NO_AUTH", "perhaps")
    with pytest.raises(SetupError, match="UMEKOMI_NO_AUTH is 'perhaps'"):
        given()


V1 = "11:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n0::/\n"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a.slice/b.service\n", {"a.slice/cpu.max": "250000 100000", "a.slice/b.service/cpu.max": "max 1"}, [3]),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, [1]),
        (V1, {"cpu/docker/abc/cpu.cfs_quota_us": "400000\n", "cpu/docker/abc/cpu.cfs_period_us": "100000\n"}, [4]),
        # Inside a container, its own group is the top of what is mounted.
        (V1, {"cpu/cpu.cfs_quota_us": "150000\n", "cpu/cpu.cfs_period_us": "100000\n"}, [2]),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_a_cpu_quota_is_read_under_both_versions_of_cgroups(tmp_path, groups, files, cores):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{name}": files[name] for name in files}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cpu_quotas(tmp_path)) == cores


def settings_under(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return given()


@pytest.mark.parametrize(
    ("variable", "advice"),
    [
        ("UMEKOMI_MAX_SEQLEN", "did you mean UMEKOMI_MAX_SEQ_LEN"),
        ("UMEKOMI_POOLING_LAYERS", r"did you mean UMEKOMI_POOLING_LAYER\?"),
        ("umekomi_model", "did you mean UMEKOMI_MODEL"),
        ("UMEKOMI_XYZZY", "unset it"),
    ],
)
def test_a_misspelt_variable_is_an_error_that_names_the_near_match(monkeypatch, variable, advice):
    with pytest.raises(SetupError, match=f"{variable} is set.*{advice}"):
        settings_under(monkeypatch, {variable: "64"})


def test_the_variables_of_kubernetes_and_of_the_client_are_passed_over(monkeypatch):
    link = {"SERVICE_HOST": "10.0.0.11", "SERVICE_PORT": "5550", "SERVICE_PORT_ZMQ": "5550"}
    link |= {"PORT": "tcp://10.0.0.11:5550", "PORT_5550_TCP": "tcp://10.0.0.11:5550", "PORT_5550_TCP_PROTO": "tcp"}
    link |= {"PORT_5550_TCP_PORT": "5550", "PORT_5550_TCP_ADDR": "10.0.0.11"}
    variables = {f"{service}_{name}": link[name] for service in ("UMEKOMI", "UMEKOMI_HTTP") for name in link}
    variables |= {"UMEKOMI_SERVER": "box", "UMEKOMI_EPOCHS": "2", "UMEKOMI_MAX_SEQ_LEN": "64"}
    assert settings_under(monkeypatch, variables) == {"max_seq_len": 64}


@pytest.mark.parametrize(("command", "package"), [(UMEKOMI, "umekomi"), (UMEKOMI_SERVER, "umekomi_server")])
def test_each_command_and_package_gives_the_installed_version(command, package):
    installed = importlib.metadata.version("umekomi")
    assert subprocess.check_output([command, "--version"], text=True) == f"{Path(command).name} {installed}\n"
    assert importlib.import_module(package).__version__ == installed

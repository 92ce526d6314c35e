"""SIGHUP: models are added, replaced and removed while the server answers."""

import itertools
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from support import checkpoints
from support.corpus import again, distinct
from support.processes import is_gone, suspended, wait_for
from support.reference import assert_same
from umekomi import ModelChangedError, SetupError, UnknownModelError
from umekomi_server import Server

TEXTS = distinct(2000)  # more chunks than one call has in flight


def write_config(path, tiny, top="", **layers):
    """Each model is the tiny one, pooled at a layer of its own."""
    tables = [f'[models.{name}]\nmodel = "{tiny.folder}"\npooling-layer = {layer}' for name, layer in layers.items()]
    path.write_text("\n".join(['http-port = 0\nprecision = "float32"\ntokenizers = 1', top, *tables]))


@pytest.fixture(scope="module")
def config(tiny, tmp_path_factory):
    write_config(path := tmp_path_factory.mktemp("config") / "umekomi.toml", tiny, first=-1, second=-2)
    return path


@pytest.fixture(scope="module")
def running(config):
    with Server(config=config) as server:
        yield server


@pytest.fixture
def server(running, config, tiny):
    write_config(config, tiny, first=-1, second=-2)
    running.reload()
    with running.client() as client:
        wait_for(lambda: len(client.status()["workers"]) == 5)
    return running


def pids(client, model, role=None):
    return [one["pid"] for one in client.status()["workers"] if one["model"] == model and role in (None, one["role"])]


def test_a_changed_model_takes_over_and_only_its_own_clients_are_told(tiny, config, server, client):
    client.encode("猫"), client.encode("猫", model="second")
    untouched, replaced = pids(client, "first"), [psutil.Process(pid) for pid in pids(client, "second")]
    write_config(config, tiny, first=-1, second=0)
    server.reload()
    with pytest.raises(ModelChangedError, match="the model second"):
        client.encode("猫", model="second")
    assert_same(client.encode(["猫"]), tiny.expected(["猫"], [-1]))
    with server.client() as new:
        assert_same(new.encode(["猫"], model="second"), tiny.expected(["猫"], [0]))
    wait_for(lambda: all(map(is_gone, replaced)))
    assert pids(client, "first") == untouched


def test_another_default_is_a_change_and_a_new_limit_is_not(tiny, config, server, client):
    client.encode("猫"), client.encode("猫", model="first")
    write_config(config, tiny, "max-text-chars = 5000", second=-2, first=-1)
    server.reload()
    assert_same(client.encode(["猫"], model="first"), tiny.expected(["猫"], [-1]))
    with pytest.raises(ModelChangedError):
        client.encode("猫")


def test_http_requests_finish_on_the_models_they_began_with_whether_replaced_or_removed(tiny, config, server, client):
    def post(model):
        return httpx.post(f"{server.http_url}/api/encode", json={"texts": TEXTS, "model": model}, timeout=120).json()

    old = {model["name"]: model["fingerprint"] for model in client.models()}
    with ThreadPoolExecutor() as pool:
        with suspended(*pids(client, "first", "tokenizer"), *pids(client, "second", "tokenizer")):
            replies = [pool.submit(post, model) for model in ("first", "second")]
            wait_for(lambda: client.status()["queues"]["chunks"] >= 16)
            write_config(config, tiny, first=0)
            server.reload()
            assert_same(post("first")["vectors"], tiny.expected(TEXTS, [0]))
            assert post("second")["error"]["code"] == "model_not_found"
        for reply, name, layer in zip(replies, old, (-1, -2)):
            assert_same(reply.result()["vectors"], tiny.expected(TEXTS, [layer]))
            assert reply.result()["fingerprint"] == old[name]
    wait_for(lambda: len(client.status()["workers"]) == 3)


def test_a_stream_gets_only_the_old_models_rows_and_a_removed_model_finishes_its_chunks(tiny, config, server, client):
    stream = client.stream(itertools.cycle(again(TEXTS, 12)))
    rows = [next(stream)]
    with ThreadPoolExecutor() as pool:
        with suspended(*pids(client, "second", "model")):
            accepted = pool.submit(client.encode, TEXTS[:5], model="second")
            wait_for(
                lambda: any(one["state"] == "busy" for one in client.status()["workers"] if one["model"] == "second")
            )
            write_config(config, tiny, first=0)
            server.reload()
        assert_same(accepted.result(), tiny.expected(TEXTS[:5], [-2]))
    with pytest.raises(ModelChangedError):
        rows.extend(stream)
    assert_same(rows, tiny.expected((TEXTS * 2)[: len(rows)], [-1]))
    with pytest.raises(UnknownModelError):
        client.encode("猫", model="second")


def test_a_reload_that_fails_changes_nothing_and_says_why(tiny, config, server, client, tmp_path):
    checkpoints.bert_folder(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    before = client.status()
    for top, said in [
        ("prot = 1", "did you mean port"),
        ("drain-seconds = 1", "--drain-seconds can't change while the server runs"),
        ('[models.new]\nmodel = "./nowhere"', "the model new can't be served: there is no file"),
        (f'[models.new]\nmodel = "{tmp_path}"', "the model new can't be served: model.safetensors"),
    ]:
        write_config(config, tiny, top, first=0)
        with pytest.raises(SetupError, match=said):
            server.reload()
        status = client.status()
        assert said in status["reload"]["error"] and status["healthy"]
        assert [one["pid"] for one in status["workers"]] == [one["pid"] for one in before["workers"]]
        assert_same(client.encode(["猫"]), tiny.expected(["猫"], [-1]))
    write_config(config, tiny)
    with pytest.raises(SetupError, match="no longer names any model"):
        server.reload()
    wait_for(lambda: len(psutil.Process(server.pid).children()) == 5)


def test_a_new_model_that_is_killed_for_its_memory_leaves_the_others_running(tiny, config, server, client):
    write_config(config, tiny, first=-1, third=0)
    for process in [psutil.Process(server.pid), *psutil.Process(server.pid).children()]:
        process.send_signal(signal.SIGHUP)  # as pkill does
    psutil.Process(wait_for(lambda: pids(client, "third", "model"))[0]).kill()
    assert "the model third can't be served" in wait_for(lambda: client.status()["reload"]["error"])
    assert [model["name"] for model in client.models()] == ["first", "second"]
    assert not any(worker["restarts"] for worker in client.status()["workers"])


def test_with_flags_alone_a_reload_takes_up_a_link_that_was_moved(tiny, tmp_path):
    shutil.copytree(tiny.folder, tmp_path / "v1")
    checkpoints.bert_folder(tmp_path / "v2", seed=1)
    (link := tmp_path / "current").symlink_to("v1")
    with Server([f"embed={link}"], precision="float32", tokenizers=1) as server, server.client() as client:
        first, workers = client.status()["fingerprint"], pids(client, "embed")
        server.reload()
        assert pids(client, "embed") == workers
        link.unlink(), link.symlink_to("v2")
        psutil.Process(workers[0]).kill()  # Until the reload, a new worker goes on with the old folder.
        assert_same(client.encode(["猫"]), tiny.expected(["猫"]))
        server.reload()
        assert client.status()["fingerprint"] != first

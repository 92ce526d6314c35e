"""Real processes, killed, stopped and poisoned."""

import asyncio
import contextlib
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from support import checkpoints
from support.corpus import SENTENCES, again, distinct
from support.processes import (
    UMEKOMI_SERVER,
    dealer,
    free_port,
    is_gone,
    next_reply,
    settled,
    suspended,
    wait_for,
    work,
    workers,
)
from support.reference import assert_same
from umekomi import AsyncBertClient, BertClient, CallTimeoutError, ModelChangedError, ServerError, UnreachableError
from umekomi_server import Server

MANY = distinct(700)


@pytest.fixture(scope="module")
def victim(tiny):
    with Server(tiny.folder, precision="float32", stuck_seconds=3) as server:
        yield server


@pytest.fixture
def client(victim):
    with victim.client() as client:
        settled(client)
        yield client


def pids(client, role):
    return [worker["pid"] for worker in workers(client, role)]


def queued(client):
    return client.status()["queues"]["chunks"]


@pytest.mark.parametrize("role", ["tokenizer", "model"])
@pytest.mark.parametrize("fault", ["dead", "stuck"])
def test_a_worker_is_replaced_and_its_work_sent_again(tiny, client, role, fault):
    before = pids(client, role)
    with ThreadPoolExecutor() as pool, suspended(*before):
        job = pool.submit(client.encode, MANY)
        wait_for(lambda: any(worker["state"] == "busy" for worker in workers(client, role)))
        for pid in before if fault == "dead" else []:
            os.kill(pid, signal.SIGKILL)
        assert_same(job.result(), tiny.expected(MANY))
    assert pids(client, role) != before
    assert any(worker["restarts"] for worker in workers(client, role))


def test_a_slow_server_is_not_taken_for_a_dead_one(tiny, victim, client):
    with victim.client(connect_timeout=1, reconnect_timeout=1) as impatient, suspended(*pids(client, "model")):
        assert_same(impatient.encode(SENTENCES), tiny.expected(SENTENCES))


def test_a_dead_server_is_an_error_and_the_client_works_again_after_it(tiny, victim):
    with victim.client(reconnect_timeout=0.5) as client:
        client.encode("猫")
        with suspended(victim.pid), pytest.raises(UnreachableError, match=victim.address):
            client.encode("犬")
        assert_same(wait_for(lambda: [client.encode("猫")]), tiny.expected(["猫"]))


def test_after_a_timeout_or_ctrl_c_the_work_is_dropped_and_no_late_reply_strays(tiny, client):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it as ignored.

    def interrupt():
        wait_for(lambda: queued(client))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with suspended(*pids(client, "model")):
        with pytest.raises(CallTimeoutError):
            client.encode(MANY, timeout=0.2)
        wait_for(lambda: not queued(client))
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            client.encode(MANY)
        wait_for(lambda: not queued(client))
    assert_same(client.encode(SENTENCES), tiny.expected(SENTENCES))
    assert client.status()["queues"]["held_bytes"] == 0


def test_ctrl_c_in_one_thread_spoils_no_call_that_shares_its_connection(tiny, victim, client, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(os, "sysconf", lambda _: 256)  # the limit of open files on macOS

    def interrupt():
        wait_for(lambda: queued(client) == 25)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with victim.client() as shared, ThreadPoolExecutor(24) as pool:
        with suspended(*pids(client, "model")):
            calls = [pool.submit(shared.encode, [text]) for text in MANY[:24]]
            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                shared.encode("猫")
        assert_same([call.result() for call in calls], tiny.expected(MANY[:24]))


def test_a_cancelled_async_call_spoils_no_other(tiny, victim, client):
    async def use():
        async with AsyncBertClient(victim.address) as bert:
            with suspended(*pids(client, "model")):
                kept = asyncio.create_task(bert.encode(SENTENCES))
                with pytest.raises(asyncio.TimeoutError):
                    await asyncio.wait_for(bert.encode(MANY), 0.2)
                with pytest.raises(CallTimeoutError):
                    await bert.encode(MANY, timeout=0.1)
            return await kept

    assert_same(asyncio.run(use()), tiny.expected(SENTENCES))


def test_work_for_a_client_that_left_is_dropped(victim, client):
    before = client.status()["totals"]
    with suspended(*pids(client, "model")):
        with dealer(victim.address) as raw:
            for id in range(5):
                raw.send(work(id, MANY[:128]))
            wait_for(lambda: queued(client) == 5)
        wait_for(lambda: not queued(client))
    after = client.status()["totals"]
    assert (after["dropped"] - before["dropped"], after["texts"] - before["texts"]) == (5, 0)


def test_a_text_that_keeps_killing_a_worker_fails_alone_and_a_full_gpu_splits_the_batch(tiny, monkeypatch, capfd):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "support/sabotage"), prepend=os.pathsep)
    monkeypatch.setenv("SABOTAGE_DIE", str(checkpoints.vocabulary().index("死")))
    monkeypatch.setenv("SABOTAGE_HANG", str(checkpoints.vocabulary().index("眠")))
    with Server(tiny.folder, precision="float32", stuck_seconds=2) as server, server.client() as client:
        for poison, role in [("毒", "tokenizer"), ("秘密の罠", "tokenizer"), ("死", "model"), ("眠", "model")]:
            with ThreadPoolExecutor() as pool:
                bystander = pool.submit(client.encode, MANY[:200])
                with pytest.raises(ServerError, match=rf"texts\[141\] made a {role} worker crash or hang"):
                    client.encode([*MANY[:141], poison, *SENTENCES])
                assert_same(bystander.result(), tiny.expected(MANY[:200]))
        status = str(client.status())
    logged = capfd.readouterr().err
    assert "KeyError" in logged
    assert "秘密" not in logged + status


def test_a_crash_loop_backs_off_shows_in_status_and_ends(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    with Server(folder, precision="float32", tokenizers=1) as server, server.client() as client:
        vocabulary = (folder / "vocab.txt").read_bytes()
        (folder / "vocab.txt").write_bytes(vocabulary.replace("猫".encode(), "狸".encode()))
        os.kill(*pids(client, "tokenizer"), signal.SIGKILL)
        with pytest.raises(ServerError, match="files or the segmenter have changed"):
            client.encode("猫")
        assert workers(client, "tokenizer")[0]["state"] == "crash loop"
        assert not client.status()["healthy"]
        (folder / "vocab.txt").write_bytes(vocabulary)
        wait_for(lambda: client.status()["healthy"])
        assert_same(client.encode(SENTENCES), tiny.expected(SENTENCES))


def test_a_stuck_or_dead_jumanpp_is_replaced(tmp_path, jumanpp):
    checkpoints.kyoto_folder(tmp_path)
    settings = {"segmenter": "jumanpp", "jumanpp": jumanpp, "tokenizers": 1, "stuck_seconds": 9, "precision": "float32"}
    with Server(tmp_path, **settings) as server, server.client() as client:
        expected = client.encode(SENTENCES)
        for harm in (psutil.Process.kill, psutil.Process.suspend):
            harm(*psutil.Process(*pids(client, "tokenizer")).children())
            assert_same(client.encode(SENTENCES), expected)
        assert client.status()["totals"]["segmenter_restarts"] == 2


def test_two_model_workers_share_one_queue_and_neither_holds_up_the_other(tiny):
    with Server(tiny.folder, precision="float32", device="cpu,cpu") as server, server.client() as client:
        first, second = pids(client, "model")
        with ThreadPoolExecutor() as pool, suspended(first, second):
            job = pool.submit(client.encode, MANY)
            wait_for(lambda: all(worker["state"] == "busy" for worker in workers(client, "model")))
            psutil.Process(second).resume()
            assert_same(job.result(), tiny.expected(MANY))
            assert pids(client, "model") == [first, second]
            os.kill(first, signal.SIGKILL)
        assert_same(client.encode(MANY), tiny.expected(MANY))


def test_a_job_rides_out_a_restart_but_not_a_change_of_model(tiny):
    port = free_port()
    with BertClient(f"127.0.0.1:{port}") as client:
        stream = client.stream(itertools.cycle(again(MANY, 40)))
        for ending in (signal.SIGKILL, signal.SIGTERM):
            server = Server(tiny.folder, precision="float32", port=port)
            assert_same(list(itertools.islice(stream, 7000)), [tiny.expected(MANY)] * 10)
            server.close(ending)
        with Server(tiny.folder, pooling_layer=[-1], port=port), pytest.raises(ModelChangedError):
            list(itertools.islice(stream, 100_000))


def test_a_job_rides_out_the_laptops_sleep(tiny, victim, client):
    program = (
        "import sys, umekomi; client = umekomi.BertClient(sys.argv[1], reconnect_timeout=2);"
        "sys.stdout.buffer.write(client.encode(sys.argv[2:]))"
    )
    with suspended(*pids(client, "model")):
        laptop = subprocess.Popen([sys.executable, "-c", program, victim.address, *MANY], stdout=subprocess.PIPE)
        wait_for(lambda: queued(client))
        with suspended(laptop.pid):
            wait_for(lambda: not queued(client))  # longer than its patience, as the worker must be replaced first
    assert_same(np.frombuffer(laptop.communicate()[0], np.float32).reshape(-1, 64), tiny.expected(MANY))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_way_of_stopping_leaves_a_process_or_a_file(tmp_path, jumanpp, how):
    checkpoints.kyoto_folder(tmp_path / checkpoints.KYOTO_NAME)
    archive = shutil.make_archive(tmp_path / checkpoints.KYOTO_NAME, "zip", tmp_path, checkpoints.KYOTO_NAME)
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    environment = os.environ | {
        "TMPDIR": str(scratch),
        "HOME": str(scratch),
        "UMEKOMI_JUMANPP": jumanpp,
        "UMEKOMI_PORT": "0",
    }
    command = [UMEKOMI_SERVER, "serve", "--model", archive, "--precision", "float32", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment, cwd=scratch) as front:
        address = front.stdout.readline().removeprefix("umekomi is ready on ").strip()
        family = psutil.Process(front.pid).children(recursive=True)
        with BertClient(address) as client, dealer(address) as raw:
            with suspended(*pids(client, "model")):
                raw.send(work(1, SENTENCES))
                wait_for(lambda: queued(client))
                front.send_signal(how)
                if how == signal.SIGTERM:
                    wait_for(lambda: not client.status()["healthy"])
                    raw.send(work(2, SENTENCES))
                    assert next_reply(raw)[:2] == (3, 2)  # turned away
            if how == signal.SIGTERM:
                kind, id, _, frames = next_reply(raw)
                assert (kind, id, len(b"".join(frames))) == (0, 1, len(SENTENCES) * 64 * 4)
        said = front.stdout.read()
    assert all(word in said for word in (archive, "jumanpp", "REDUCE_MEAN of layer -2", "cpu", "float32"))
    assert front.returncode == (-how if how == signal.SIGKILL else 0)
    wait_for(lambda: all(map(is_gone, family)))
    assert len(family) >= 5
    assert {path.name for path in scratch.iterdir()} <= {".nv"}  # the cache of NVIDIA's driver


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2048, reason="needs 2,048 descriptors")
def test_a_program_with_over_a_thousand_open_files_can_start_a_server(tiny):
    with contextlib.ExitStack() as stack:
        for _ in range(1100):
            stack.enter_context(open(os.devnull))
        with Server(tiny.folder, precision="float32") as server, server.client() as client:
            assert_same(client.encode(SENTENCES), tiny.expected(SENTENCES))


def test_a_server_out_of_descriptors_says_so_and_its_clients_do_not_advise_starting_one(tiny, capfd):
    with Server(tiny.folder, precision="float32") as server:
        front, logged = psutil.Process(server.pid), []
        limits = front.rlimit(resource.RLIMIT_NOFILE)
        assert limits[0] >= min(limits[1], 65_536)
        front.rlimit(resource.RLIMIT_NOFILE, (8, limits[1]))
        with server.client(connect_timeout=1) as client:
            with pytest.raises(UnreachableError, match=r"takes connections.*out of file descriptors"):
                client.encode("猫")
            wait_for(lambda: logged.append(capfd.readouterr().err) or "out of file descriptors" in "".join(logged))
        front.rlimit(resource.RLIMIT_NOFILE, limits)
        with server.client() as client:
            assert_same(client.encode(SENTENCES), tiny.expected(SENTENCES))


def test_a_failed_start_says_why_in_one_line(tiny, victim, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"cut short")
    port = victim.address.rpartition(":")[2]
    for flags, message in [
        (["--port", "0"], "model.safetensors of"),
        (["--port", port], f"can't listen on 127.0.0.1:{port}"),
    ]:
        run = subprocess.run([UMEKOMI_SERVER, "serve", "--model", folder, *flags], capture_output=True, text=True)
        assert run.returncode == 1
        assert run.stderr.startswith(f"umekomi-server: {message}")
        assert run.stderr.count("\n") == 1

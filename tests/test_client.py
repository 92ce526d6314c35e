import asyncio
import itertools
import json
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from support.corpus import SENTENCES, again, distinct
from support.processes import free_port, wait_for
from support.reference import assert_same
from umekomi import AsyncBertClient, BertClient, CallTimeoutError, InputError, UnreachableError
from umekomi_server.outputs import OUTPUTS

MANY = distinct(700)


@pytest.mark.parametrize(
    "kind",
    [list, tuple, iter, np.array, lambda texts: np.array(texts, object), lambda texts: pd.Series(texts)[::-1][::-1]],
)
def test_any_ordered_collection_gives_a_writable_float32_array(tiny, client, kind):
    vectors = client.encode(kind(SENTENCES))
    assert_same(vectors, tiny.expected(SENTENCES))
    assert vectors.dtype == np.float32
    vectors += 1


def test_one_str_gives_one_vector_and_no_texts_give_no_rows(tiny, client):
    assert client.encode("猫").shape == (64,)
    assert client.encode([]).shape == (0, 64)
    assert client.encode([], pooling_strategy="NONE") == client.tokenize([]) == list(client.stream([])) == []


def test_a_large_call_keeps_its_order_and_shows_progress(tiny, client, capsys):
    assert_same(client.encode(MANY, progress=True), tiny.expected(MANY))
    assert "700/700" in capsys.readouterr().err


def test_stream_reads_only_a_bounded_way_ahead(tiny, client):
    source = itertools.count()
    stream = client.stream(MANY[number % 700] for number in source)
    assert_same(list(itertools.islice(stream, 700)), tiny.expected(MANY))
    assert_same([client.encode("猫")], tiny.expected(["猫"]))  # while the stream is paused
    assert next(source) < 20_000


def test_stream_gives_all_that_comes_before_a_bad_text(tiny, client):
    rows = []
    with pytest.raises(InputError, match=r"texts\[300\] is None"):
        rows.extend(client.stream([*MANY[:300], None, "猫"]))
    assert_same(rows, tiny.expected(MANY[:300]))


def test_similarity_is_the_cosine(tiny, client):
    unit = tiny.expected(SENTENCES)
    unit /= np.linalg.norm(unit, axis=1)[:, None]
    assert_same(client.similarity(SENTENCES), unit @ unit.T)
    assert_same(client.similarity(SENTENCES[:2], SENTENCES[2:]), unit[:2] @ unit[2:].T)
    assert client.similarity(SENTENCES[0], SENTENCES[1]) == pytest.approx(unit[0] @ unit[1], abs=1e-4)
    with pytest.raises(InputError, match=r"others\[1\] has \d+ tokens"):
        client.similarity(SENTENCES, ["猫", "猫 " * 99], overflow="error")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (None, "is None; every text must be a str"),
        (float("nan"), "is NaN"),
        (pd.NA, "is of type NAType"),
        (b"bytes", "is of type bytes"),
        ("猫\ud800", "has a lone surrogate at character 1"),
        (["一", "二", "三"], "is a list of 3.*is_tokenized"),
        (["一", None], "holds None"),
        ([["一"], ["二"]], "is nested too deeply"),
    ],
    ids=range(8),
)
def test_a_bad_text_is_reported_with_its_index(client, bad, message):
    with pytest.raises(InputError, match=rf"texts\[1400\] {message}") as caught:
        client.encode([*MANY, *MANY, bad, "猫"])
    assert pickle.loads(pickle.dumps(caught.value)).index == 1400


@pytest.mark.parametrize("texts", [None, 7, {"猫"}, {"猫": 1}, b"cat", pd.DataFrame({"text": ["猫"]})], ids=type)
def test_what_has_no_order_of_texts_is_refused(client, texts):
    with pytest.raises(InputError, match="texts is"):
        client.encode(texts)


def test_one_client_serves_many_threads(tiny, client):
    parts = [MANY[start::50] for start in range(50)]
    with ThreadPoolExecutor(10) as pool:
        assert_same(list(pool.map(client.encode, parts)), [tiny.expected(part) for part in parts])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_one_client_works_on_both_sides_of_a_fork(tiny, client):
    client.encode("猫")
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(client.encode(MANY[:200])))
    child.start()
    assert_same(client.encode(MANY[200:]), tiny.expected(MANY[200:]))
    assert_same(results.get(timeout=60), tiny.expected(MANY[:200]))
    child.join()
    assert_same(pickle.loads(pickle.dumps(client)).encode(["猫"]), tiny.expected(["猫"]))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("taken", [0, None])
def test_a_stream_begun_before_a_fork_goes_on_or_is_dropped_on_each_side_alone(tiny, client, taken):
    stream = client.stream(again(MANY, 8), timeout=120)
    rows = [next(stream)]

    def in_the_child():
        results.put(rows + list(itertools.islice(stream, taken)))
        stream.close()

    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=in_the_child, daemon=True)
    child.start()
    expected = np.vstack([tiny.expected(MANY)] * 8)
    assert_same(results.get(timeout=120), expected[: 1 if taken == 0 else None])
    child.join()
    assert child.exitcode == 0
    assert_same(rows + list(stream), expected)


UNDER_A_FILE_LIMIT = """
import json, os, resource, sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from umekomi import BertClient, UnreachableError
from umekomi_server.outputs import OUTPUTS

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
client, texts, together = BertClient(sys.argv[1]), json.load(sys.stdin), threading.Barrier(100, timeout=120)

def work(part):
    together.wait()
    stream = client.stream(part)
    first = next(stream)
    together.wait()  # All the streams are open now, and each thread makes other calls beside its own.
    return [[first, *stream], [client.encode(text) for text in part]]

with ThreadPoolExecutor(100) as pool:
    np.save(sys.argv[2], list(pool.map(work, [texts[start::100] for start in range(100)])))
clients = [BertClient(sys.argv[1]) for _ in range(200)]
try:
    streams = [(stream := own.stream(["a"]), next(stream)) for own in clients]
except UnreachableError as error:
    print(error)
"""


def test_a_hundred_threads_share_a_client_under_the_file_limit_of_macos(tiny, server, tmp_path):
    command = [sys.executable, "-c", UNDER_A_FILE_LIMIT, server.address, tmp_path / "out.npy"]
    done = subprocess.run(command, input=json.dumps(MANY), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert_same(np.load(tmp_path / "out.npy"), [[tiny.expected(MANY[start::100])] * 2 for start in range(100)])
    assert "raise `ulimit -n`" in done.stdout


def test_the_async_client_has_the_same_methods_in_any_loop(tiny, server, client):
    bert = AsyncBertClient(server.address)

    async def use():
        singles = await asyncio.gather(*map(bert.encode, MANY))
        assert_same(singles, tiny.expected(MANY))
        assert_same([row async for row in bert.stream(iter(MANY))], singles)
        assert await bert.tokenize("猫") == client.tokenize(
            "猫"
        )  # The blocking one works inside a loop, as in a notebook.
        assert (await bert.status())["healthy"]
        with pytest.raises(InputError, match="layers are"):
            await bert.encode("猫", pooling_layer=9)

    asyncio.run(use())
    asyncio.run(use())
    asyncio.run(bert.close())


def test_with_no_server_the_error_names_the_address(monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("UMEKOMI_SERVER", address)
    with pytest.raises(UnreachableError, match=address):
        BertClient(connect_timeout=0.3).encode("猫")
    with pytest.raises(UnreachableError, match=address):
        asyncio.run(AsyncBertClient(connect_timeout=0.3).status())


@pytest.mark.parametrize("address", ["host:port", "host:70000", "http://host", "SHORTKEY@host:1"])
def test_a_bad_address_is_refused_without_showing_its_key(address):
    with pytest.raises(InputError) as caught:
        BertClient(address)
    assert "SHORTKEY" not in str(caught.value)


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("umekomi", "torch transformers tqdm chardet umekomi_server"),
        ("umekomi_server.serving.front", "torch transformers tokenizers"),
        ("umekomi_server.processes.tokenizer_worker", "torch transformers umekomi_server.model.engine"),
        ("umekomi_server.model.engine", "transformers zmq umekomi_server.text"),
        (", ".join(name.partition(":")[0] for name in OUTPUTS.values()), "torch tokenizers"),
        ("umekomi_shared.messages", "umekomi umekomi_server"),
    ],
)
def test_each_part_imports_only_what_it_needs(module, heavy):
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True)
    assert not set(loaded.split()) & set(heavy.split())


def test_stream_yields_from_a_slow_source_without_filling_its_window(client):
    before, read = client.status()["totals"]["texts"], []

    def slow():
        for text in MANY * 2:
            if len(read) == 129:
                wait_for(lambda: client.status()["totals"]["texts"] >= before + 128)
            read.append(text)
            yield text

    next(client.stream(slow()))
    assert len(read) <= 512


def test_an_idle_connection_keeps_no_monitor_that_could_fill_up_and_block_zeromq(client):
    lonely = BertClient(f"127.0.0.1:{free_port()}")
    with pytest.raises(CallTimeoutError):
        lonely.encode("猫", timeout=0.1)
    client.encode("猫")
    assert all(own._pool().connections[0]._monitor.closed for own in (lonely, client))

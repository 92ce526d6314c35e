"""Bounds, refusals and malformed messages."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
import zmq

from support.corpus import SENTENCES, distinct
from support.processes import dealer, next_reply, suspended, wait_for, work, workers
from support.reference import assert_same
from umekomi import BertClient, LimitError, ProtocolError
from umekomi_server import Server

MANY = distinct(700)
ANSWER, ERROR, BUSY = 0, 2, 3
CAPACITY = 1_000_000


@pytest.fixture(scope="module")
def narrow(tiny):
    limits = {"max_text_chars": 30_000, "max_message_bytes": 65_536, "max_reply_bytes": 2_000_000}
    with Server(tiny.folder, precision="float32", max_queued_bytes=CAPACITY, **limits) as server:
        yield server


@pytest.fixture
def client(narrow):
    with narrow.client() as client:
        yield client


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a" * 30_001, {}, r"texts\[1\] has 30,001 characters; the limit is 30,000 \(--max-text-chars\)"),
        ("猫" * 25_000, {}, r"texts\[1\] begins a message .* 65,536 \(--max-message-bytes\)"),
        ("猫 " * 9000, {"pooling_strategy": "NONE"}, r"texts\[1\] begins a reply .* 2,000,000 \(--max-reply-bytes\)"),
    ],
    ids=["text", "message", "reply"],
)
def test_a_refusal_names_the_limit(tiny, client, text, options, message):
    with pytest.raises(LimitError, match=message):
        client.encode(["猫", text], **options)
    assert_same(client.encode(["猫"]), tiny.expected(["猫"]))


def test_the_server_checks_for_itself(narrow):
    with dealer(narrow.address) as raw:
        nested = msgpack.packb([2, 0, 4, "", msgpack.packb(["encode", {}]), 1, b"\x91" * 5000 + b"\xa0", "", 0])
        requests = [work(1, ["a" * 30_001]), work(2, [None]), work(3, [[["a"], ["b"]]]), nested, work(5, [""] * 9000)]
        for request, said in zip(requests, ["--max-text-chars", "is None", "nested", "nested", "--max-reply-bytes"]):
            raw.send(request)
            kind, _, (_, reason, _), _ = next_reply(raw)
            assert kind == ERROR
            assert said in reason


def test_a_chunk_far_larger_than_any_client_makes_is_refused(narrow):
    with dealer(narrow.address) as raw:
        raw.send(work(1, ["猫" * 100] * 128))
        assert "several texts in one chunk" in next_reply(raw)[2][1]


def test_a_full_server_makes_clients_wait_and_neither_grows_nor_drops(tiny, narrow, client):
    def job(_):
        with narrow.client() as own:
            return own.encode(MANY)

    with ThreadPoolExecutor(12) as pool:
        with suspended(*(worker["pid"] for worker in workers(client, "model"))):
            results = pool.map(job, range(12))
            wait_for(lambda: client.status()["totals"]["turned_away"] > 100)
            assert 0 < client.status()["queues"]["held_bytes"] <= CAPACITY
            assert client.tokenize("猫").words == ["猫"]  # There is still room for a small request.
            assert workers(client, "model")[0]["restarts"] == 0
        for result in results:
            assert_same(result, tiny.expected(MANY))


def test_a_client_that_stops_reading_holds_up_only_itself_and_loses_nothing(tiny, narrow, client):
    with dealer(narrow.address, rcvhwm=1, rcvbuf=4096) as deaf:
        before, sent = client.status()["totals"], 0

        def since(name):
            return client.status()["totals"][name] - before[name]

        while not since("turned_away"):
            deaf.send(work(sent := sent + 1, MANY[:128], pooling_layer=[0] * 4))
            wait_for(lambda sent=sent: since("requests") + since("turned_away") == sent)
        assert client.status()["queues"]["held_bytes"] <= CAPACITY
        assert_same(client.encode(MANY), tiny.expected(MANY))
        replies = [next_reply(deaf) for _ in range(sent)]
    assert sorted(id for _, id, _, _ in replies) == list(range(1, sent + 1))
    answers = [
        np.frombuffer(b"".join(frames), np.float32).reshape(128, -1) for kind, _, _, frames in replies if kind != BUSY
    ]
    # ZeroMQ's queue took more than the server itself holds. It doesn't promise to take all 64 of its high-water mark.
    assert sum(answer.nbytes for answer in answers) > 4 * CAPACITY
    assert_same(answers, [tiny.expected(MANY[:128], [0] * 4)] * len(answers))
    wait_for(lambda: client.status()["queues"]["held_bytes"] == 0)


def test_a_large_reply_arrives_whole_and_is_released(client):
    assert client.encode("猫 " * 6000, pooling_strategy="NONE", special_tokens=False).shape == (6000, 64)
    wait_for(lambda: client.status()["queues"]["held_bytes"] == 0)


def test_a_server_names_both_protocol_versions(narrow):
    with dealer(narrow.address) as raw:
        raw.send(msgpack.packb([7, "anything", {"at": "all"}]))
        assert "client speaks protocol version 7 and the server version 2" in next_reply(raw)[2][1]


def test_a_client_names_both_protocol_versions():
    with zmq.Context() as context, context.socket(zmq.ROUTER) as newer:
        port = newer.bind_to_random_port("tcp://127.0.0.1")
        answer = threading.Thread(target=lambda: newer.send_multipart([newer.recv_multipart()[0], msgpack.packb([7])]))
        answer.start()
        with pytest.raises(ProtocolError, match="version 7 and the client version 2; upgrade umekomi on the client"):
            BertClient(f"127.0.0.1:{port}").encode("猫")
        answer.join()


def malformed(chooser):
    """A sound request with bytes changed, a field replaced, or options and texts of any shape."""
    odd = [
        None,
        True,
        -1,
        2**63,
        1.5,
        "",
        "NONE",
        "猫",
        b"\xff",
        [],
        [[]],
        {},
        {"a": 1},
        [0, -1],
        ["猫", "犬"],
        [["猫"]],
    ]
    names = "pooling_layer pooling_strategy layer_weights dimensions dtype prompt is_tokenized overflow top".split()
    sound, kind = work(chooser.getrandbits(40), SENTENCES[:2]), chooser.randrange(5)
    fields = msgpack.unpackb(sound)
    if kind == 0:
        return [chooser.randbytes(chooser.randrange(40)) for _ in range(chooser.randint(1, 3))]
    if kind == 1:
        at = chooser.randrange(len(sound))
        return [sound[:at] + chooser.randbytes(chooser.randrange(3)) + sound[at + chooser.randrange(1, 9) :]]
    if kind == 2:
        fields[chooser.randrange(9)] = chooser.choice([*odd, 1, 2, 3])
    else:
        method = chooser.choice(["encode", "encode_words", "tokenize", "classify", "neighbors", "status", [], {}])
        fields[4] = msgpack.packb([method, {chooser.choice(names): chooser.choice(odd) for _ in range(kind - 3)}])
        fields[6] = msgpack.packb(chooser.choices(odd, k=2))
    return [msgpack.packb(fields)]


def test_100_000_malformed_messages_cause_no_crash_or_hang(tiny, narrow, client):
    chooser = random.Random(0)
    with dealer(narrow.address) as raw:
        for round in range(2000):
            for _ in range(50):
                raw.send_multipart(malformed(chooser))
            raw.send(msgpack.packb([2, 1, 2**50 + round, "", b"", 0, b"\x90", "", 0]))
            while next_reply(raw)[1] != 2**50 + round:
                pass
    assert_same(client.encode(SENTENCES), tiny.expected(SENTENCES))
    wait_for(lambda: client.status()["queues"]["held_bytes"] == 0)
    assert not any(worker["restarts"] for worker in client.status()["workers"])


def test_a_reply_is_counted_before_it_is_cut_to_its_dimensions(client):
    with pytest.raises(LimitError, match="--max-reply-bytes"):
        client.encode_words("猫 " * 1000, pooling_layer=[0] * 64, dimensions=1)


def test_a_long_text_at_the_tokenizer_holds_up_no_ordinary_chunk(tiny):
    with (
        Server(tiny.folder, precision="float32", tokenizers=2) as server,
        server.client() as client,
        suspended(workers(client, "tokenizer")[1]["pid"]),
        dealer(server.address) as raw,
    ):
        raw.send(work(1, ["猫" * 20_000]))
        wait_for(lambda: client.status()["queues"]["chunks"])
        assert_same(client.encode(MANY), tiny.expected(MANY))
        assert workers(client, "tokenizer")[1]["restarts"] == 0

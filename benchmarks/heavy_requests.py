"""The heavy requests of the `neighbours` suite. Each returns its outcome, and the bytes that it sent and got."""

import functools
import http.client
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgpack
import orjson
import zmq

from benchmarks import workloads
from umekomi import BertClient, LimitError
from umekomi.calls import Call

MESSAGE_BYTES = 16 << 20
WIDE = {"pooling_layer": [0] * 24}  # The tiny model's rows are then as wide as BERT-base's, and come far faster.
TOKENS = WIDE | {"pooling_strategy": "NONE"}


class Outcome(NamedTuple):
    refusal: str
    request_bytes: int
    reply_bytes: int


class Case(NamedTuple):
    title: str
    server: str
    send: Callable
    light_user: str = "a sentence"
    allowed_wait: float = 0.5


def text(length):
    return "".join(itertools.islice(itertools.cycle("".join(workloads.texts("long"))), length))


def sentences(count=None):
    """By default, as many as fit into one message."""
    if count is None:
        sizes = itertools.accumulate(len(orjson.dumps(one)) + 1 for one in itertools.cycle(workloads.texts("short")))
        count = next(at for at, size in enumerate(sizes) if size > MESSAGE_BYTES - 1000)
    return list(itertools.islice(itertools.cycle(workloads.texts("short")), count))


def native(method, texts, **options):
    """The answers are only measured, since reading them is the laptop's work."""

    def send(server):
        def size(answer):
            return [len(answer.reply.body) + sum(map(len, answer.frames))]

        with BertClient(server.address) as client:
            call = Call.over(method, texts, size, dict(options), is_one_query=method == "neighbors")
            try:
                sizes = [one for answer in client._answers(call) for one in size(answer)]  # Repeats are sent too.
            except LimitError as error:
                return Outcome(str(error), len(msgpack.packb(texts)), 0)
        return Outcome("", len(msgpack.packb(texts)), sum(sizes))

    return send


def post(path, **body):
    data = orjson.dumps(body)

    def send(server):
        connection = http.client.HTTPConnection(server.http_url.removeprefix("http://"))
        connection.request("POST", path, data)
        reply = connection.getresponse()
        if reply.status == 413:
            return Outcome(reply.read().decode(), len(data), 0)
        assert reply.status == 200, reply.read()
        return Outcome("", len(data), sum(map(len, iter(lambda: reply.read(1 << 20), b""))))

    return send


def bert_serving(texts):
    data = orjson.dumps(texts)

    def send(server):
        with zmq.Context() as context, context.socket(zmq.PUSH) as requests, context.socket(zmq.SUB) as replies:
            replies.subscribe(b"heavy")
            for socket, port in zip((requests, replies), server.bert_serving_ports):
                socket.connect(f"tcp://127.0.0.1:{port}")
            requests.send_multipart([b"heavy", data, b"1", b"%d" % len(texts)])
            _, header, rows, _ = replies.recv_multipart(copy=False)
        if not len(rows):
            return Outcome(orjson.loads(header.bytes)["dtype"], len(data), 0)
        return Outcome("", len(data), len(header) + len(rows))

    return send


def together(sends, counted=None):
    """With `counted`, the server is allowed the memory of only so many of them."""

    def send(server):
        with ThreadPoolExecutor(len(sends)) as pool:
            refusals, requests, replies = zip(*pool.map(lambda one: one(server), sends))
        return Outcome(max(refusals), sum(requests[:counted]), sum(replies[:counted]))

    return send


@functools.cache
def cases():
    million, window, most, marks = text(1_000_000), text(9000), sentences(), "a" + "\u0301" * 7999
    five, words, query = [million] * 5, [f"語{number}" for number in range(100)], "日本で一番高い山は？"
    bulk = [post("/v1/embeddings", input=sentences(500), user=f"user {n // 4}") for n in range(16)]
    bodies = [post("/api/encode", texts=sentences(26_000), dimensions=1)] * 60
    base64 = {"encoding_format": "base64"}
    return [
        Case("a window of 8,192 tokens", "modernbert", native("encode", [window], overflow="truncate"), allowed_wait=1),
        Case(
            "that, NONE of 21 layers",
            "modernbert",
            native("encode", [window], overflow="truncate", pooling_layer=list(range(21)), pooling_strategy="NONE"),
            allowed_wait=1,
        ),
        Case(
            "that, a sum of 22 layers",
            "modernbert",
            native("encode", [window], overflow="truncate", pooling_layer=list(range(22)), layer_weights=[1] * 22),
            allowed_wait=1,
        ),
        Case("tokenize 1M characters, BPE", "modernbert", native("tokenize", [million])),
        Case("tokenize 8,000 marks, BPE", "modernbert", native("tokenize", [marks])),
        Case("two texts of 1M characters", "jumanpp", native("encode", [million] * 2), "a paragraph"),
        Case("chunks of 1M characters, Juman++", "jumanpp", native("encode_chunks", [million]), "a paragraph"),
        Case("tokenize 8,000 marks, Juman++", "jumanpp", native("tokenize", [marks])),
        Case("encode 1M characters, default model", "default", native("encode", [million]), "a paragraph"),
        Case("tokenize 1M characters, SentencePiece", "default", native("tokenize", [million])),
        Case("tokenize 1M ligatures", "default", native("tokenize", ["\ufdfa" * 1_000_000])),
        Case("tokenize 55,000 ligatures", "default", native("tokenize", ["\ufdfa" * 55_000])),
        Case("tokenize 1M marks, SentencePiece", "default", native("tokenize", [marks * 125])),
        Case("four users' four bulk requests", "default", together(bulk), "24 sentences over HTTP"),
        Case(
            "encode 1M characters, 64 layers",
            "tiny",
            native("encode", [million], pooling_layer=[0] * 64, pooling_strategy="REDUCE_MEAN_MAX"),
        ),
        Case("encode 1M given words", "tiny", native("encode", [list(million.replace(" ", "。"))], is_tokenized=True)),
        Case("encode NONE", "tiny", native("encode", [text(260_000)], **TOKENS)),
        Case("encode_words", "tiny", native("encode_words", [text(260_000)], **WIDE)),
        Case("tokenize 1M characters, MeCab", "tiny", native("tokenize", [million]), "a paragraph"),
        Case("tokenize 8,000 marks, MeCab", "tiny", native("tokenize", [marks])),
        Case("tokenize 100,000 marks, MeCab", "tiny", native("tokenize", ["a" + "\u0301" * 99_999])),
        Case("chunks of 1M characters", "tiny", native("encode_chunks", [million], chunk_tokens=8), "a paragraph"),
        Case("TEI: /tokenize of 1M characters", "tiny", post("/tokenize", inputs=[million] * 2)),
        Case("TEI: /embed_all", "tiny", post("/embed_all", inputs=[text(260_000)], **WIDE)),
        Case("TEI: /predict", "tiny", post("/predict", inputs=[["猫"]] * 300_000)),
        Case("Cohere: /v2/rerank", "tiny", post("/v2/rerank", query="猫", documents=["犬"] * 300_000)),
        Case(
            "Cohere: max_tokens_per_doc",
            "tiny",
            post("/v2/rerank", query="猫", documents=[million] * 2, max_tokens_per_doc=40_000),
        ),
        Case("classify 1M characters", "tiny", native("classify", [million])),
        Case("rerank 1M characters", "tiny", native("rerank", [[text(500_000)] * 2])),
        Case("HTTP encode, 16 MB", "tiny", post("/api/encode", texts=most, pooling_layer=[0] * 6)),
        Case("HTTP encode, 16 MB, too wide", "tiny", post("/api/encode", texts=most, **WIDE)),
        Case("HTTP encode, 1M texts", "tiny", post("/api/encode", texts=["猫"] * 1_000_000)),
        Case("HTTP encode, 4M texts", "tiny", post("/api/encode", texts=["a"] * 4_000_000, dimensions=1)),
        Case("HTTP encode, 1M given words", "tiny", post("/api/encode", texts=[["猫"] * 1_000_000], is_tokenized=True)),
        Case("HTTP encode NONE", "tiny", post("/api/encode", texts=[text(90_000)], **TOKENS)),
        Case("HTTP encode NONE, base64", "tiny", post("/api/encode", texts=[text(190_000)], **TOKENS, **base64)),
        Case("HTTP encode NONE, too long", "tiny", post("/api/encode", texts=[text(260_000)], **TOKENS)),
        Case("HTTP encode NONE, too many", "tiny", post("/api/encode", texts=most, **TOKENS)),
        Case(
            "HTTP encode_words, 1M characters", "tiny", post("/api/encode_words", texts=[million], pooling_layer=[0, 0])
        ),
        Case("HTTP tokenize, 1M characters", "tiny", post("/api/tokenize", texts=[million])),
        Case(
            "HTTP tokenize, 10,000 texts",
            "tiny",
            post("/api/tokenize", texts=[million[at : at + 90] for at in range(0, 900_000, 90)]),
        ),
        Case("HTTP tokenize, 16 MB", "tiny", post("/api/tokenize", texts=most)),
        Case("HTTP similarity, 11,000 texts", "tiny", post("/api/similarity", texts=sentences(11_000))),
        Case("HTTP similarity, 6,800 texts", "tiny", post("/api/similarity", texts=sentences(6800), **WIDE)),
        Case(
            "HTTP similarity, one with 16 MB",
            "tiny",
            post("/api/similarity", texts=most[:150_000], others=query, **WIDE),
        ),
        Case("HTTP classify, 16 MB", "tiny", post("/api/classify", texts=most)),
        Case("HTTP rerank, 16 MB", "tiny", post("/api/rerank", query=query, texts=most)),
        Case("HTTP embeddings, 16 MB", "tiny", post("/v1/embeddings", input=most, pooling_layer=[0] * 12, **base64)),
        Case("HTTP embeddings, five long texts", "tiny", post("/v1/embeddings", input=five)),
        Case("HTTP /encode, 16 MB", "tiny", post("/encode", texts=most)),
        Case("bert-serving, 16 MB", "tiny", bert_serving(most)),
        Case("bert-serving, five long texts", "tiny", bert_serving(five)),
        Case("bert-serving, NONE", "tiny, NONE", bert_serving([text(260_000)])),
        Case("HTTP /encode, NONE", "tiny, NONE", post("/encode", texts=sentences(700))),
        Case("encode NONE, encrypted", "tiny, keys", native("encode", [text(260_000)], **TOKENS)),
        Case("60 bodies of 2 MB, room for 1 MB", "tiny, 1 MB", together(bodies, counted=1)),
        Case("tag 1M characters", "tiny-tagger", native("tag", [million])),
        Case("HTTP tag, 1M characters", "tiny-tagger", post("/api/tag", texts=[million])),
        Case("HTTP tag, 100,000 texts", "tiny-tagger", post("/api/tag", texts=sentences(100_000))),
        Case("encode_sparse 1M characters", "tiny-splade", native("encode_sparse", [million])),
        Case("HTTP encode_sparse, 10,000 blank texts", "tiny-splade", post("/api/encode_sparse", texts=[""] * 10_000)),
        Case("neighbors, 100 words", "word vectors", native("neighbors", words, measure="3cosmul", top=10_000)),
        Case(
            "HTTP neighbors, 100 words",
            "word vectors",
            post("/api/neighbors", positive=words, measure="3cosmul", top=10_000),
        ),
    ]

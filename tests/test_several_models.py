"""One server with an embedder, a reranker and a Juman++ model."""

import asyncio
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import httpx
import numpy as np
import openai
import pytest
import transformers
from prometheus_client.parser import text_string_to_metric_families

from support import checkpoints
from support.corpus import SENTENCES, distinct
from support.processes import UMEKOMI, UMEKOMI_SERVER
from support.reference import assert_same
from umekomi import AsyncBertClient, InputError, UnknownModelError
from umekomi_server import Server

TEXTS = distinct(400)


@pytest.fixture(scope="module")
def models(tiny, jumanpp, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    checkpoints.bert_folder(
        folder / "rank", model_class=transformers.BertForSequenceClassification, num_labels=1, seed=1
    )
    checkpoints.kyoto_folder(folder / checkpoints.KYOTO_NAME)
    kyoto = {
        "model": str(folder / checkpoints.KYOTO_NAME),
        "jumanpp": jumanpp,
        "pooling_strategy": "CLS",
        "max_seq_len": 16,
    }
    return {"embed": {"model": str(tiny.folder)}, "rank": {"model": str(folder / "rank")}, "京都": kyoto}


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "umekomi.toml"
    lines = ['http-port = 0\nbert-serving-ports = "0,0"\nprecision = "float32"\ntokenizers = 1']
    for name, settings in models.items():
        lines += [f'[models."{name}"]', *(f"{key.replace('_', '-')} = {json.dumps(settings[key])}" for key in settings)]
    config.write_text("\n".join(lines), "utf-8")
    with Server(config=config) as server:
        yield server


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.http_url, timeout=60) as http:
        yield http


def rows(client, name, texts, **options):
    if name == "rank":
        return [[found.score] for found in sorted(client.rerank("猫", texts, **options))]
    return client.encode(texts, **options)


def test_concurrent_clients_get_the_rows_of_three_separate_servers(models, server, client):
    expected, fingerprints = {}, []
    for name, settings in models.items():
        with Server(precision="float32", tokenizers=1, **settings) as alone, alone.client() as own:
            expected[name] = np.array(rows(own, name, TEXTS))
            fingerprints.append(own.status()["fingerprint"])

    def use(number):
        name, chosen = list(models)[number % 3], slice(number, number + [1, 7, 300, 40][number % 4])
        with server.client(model=name) as own:
            assert_same(rows(own, name, TEXTS[chosen]), expected[name][chosen])
        assert_same(rows(client, name, TEXTS[chosen], model=name), expected[name][chosen])

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(use, range(48)))
    assert [model["fingerprint"] for model in client.models()] == fingerprints


def test_the_list_says_what_each_model_is_and_can_do(client):
    found = [(one["name"], one["state"], one["segmenter"], "rerank" in one["methods"]) for one in client.models()]
    assert found == [
        ("embed", "ready", "mecab-unidic", False),
        ("rank", "ready", "mecab-unidic", True),
        ("京都", "ready", "jumanpp", False),
    ]
    assert client.status(model="京都")["max_seq_len"] == 16 and client.status()["name"] == "embed"
    with pytest.raises(InputError, match="the model embed has no rerank; choose a model that has: rank"):
        client.rerank("猫", ["犬"])


def test_no_name_or_any_is_the_default_and_another_name_lists_those_served(tiny, server, client, embedder):
    with server.client(model="京都") as own:
        assert_same([client.encode("猫"), own.encode("猫", model="any")], tiny.expected(["猫"] * 2))
    for call in (lambda: client.encode(TEXTS, model="Embed"), lambda: client.status(model="Embed")):
        with pytest.raises(UnknownModelError, match="as 'Embed'; choose from 'embed', 'rank', '京都'"):
            call()
    with pytest.raises(UnknownModelError):
        embedder.encode("猫", model="rank")
    assert [model["name"] for model in embedder.models()] == [str(tiny.folder)]


def test_the_async_client_and_the_command_line_choose_by_name(server, client, tmp_path):
    async def encode():
        async with AsyncBertClient(server.address, model="京都") as bert:
            return await bert.encode(SENTENCES), len(await bert.models())

    (tmp_path / "in.txt").write_text("\n".join(SENTENCES), "utf-8")
    flags = ["--server", server.address, "--model", "京都"]
    subprocess.run([UMEKOMI, "encode", tmp_path / "in.txt", "-o", tmp_path / "out.npy", *flags], check=True)
    vectors, count = asyncio.run(encode())
    assert_same([vectors, np.load(tmp_path / "out.npy")], [client.encode(SENTENCES, model="京都")] * 2)
    shown = subprocess.check_output([UMEKOMI, "status", *flags], text=True)
    assert count == 3 and all(model["fingerprint"] in shown for model in client.models())
    assert "segmenter jumanpp" in shown and "since the start" in shown


def test_every_http_reply_names_its_model_and_fingerprint(client, http):
    fingerprint = client.status(model="京都")["fingerprint"]
    replies = [
        http.post(path, json={field: ["猫"], "model": "京都"})
        for path, field in [
            ("/api/encode", "texts"),
            ("/v1/embeddings", "input"),
            ("/encode", "texts"),
            ("/api/tokenize", "texts"),
        ]
    ]
    replies.append(http.post("/api/encode?model=京都", json={"texts": ["猫"]}))
    assert {(reply.json()["model"], reply.json()["fingerprint"]) for reply in replies} == {("京都", fingerprint)}
    assert_same(
        [replies[0].json()["vectors"], replies[-1].json()["vectors"]], [client.encode(["猫"], model="京都")] * 2
    )
    replies += [http.get("/api/status?model=京都"), http.post("/api/encode", json={"texts": [None], "model": "京都"})]
    named = {(reply.headers["umekomi-model"], reply.headers["umekomi-fingerprint"]) for reply in replies}
    assert named == {(quote("京都"), fingerprint)}


def test_openais_package_lists_the_models_and_gets_a_404_for_another(tiny, server, http):
    api = openai.OpenAI(base_url=f"{server.http_url}/v1", api_key="unused")
    assert [model.id for model in api.models.list()] == ["embed", "rank", "京都"]
    assert [model["name"] for model in http.get("/api/models").json()["models"]] == ["embed", "rank", "京都"]
    assert api.embeddings.create(model="any", input="猫").model == "embed"
    with pytest.raises(openai.NotFoundError, match="'embed', 'rank', '京都'") as caught:
        api.embeddings.create(model="text-embedding-3-small", input="猫")
    assert caught.value.code == "model_not_found"
    assert http.post("/api/encode", json={"texts": "猫", "model": 3}).status_code == 400


def test_the_bert_serving_ports_serve_the_default_model(tiny, server):
    from bert_serving.client import BertClient

    with BertClient("127.0.0.1", *server.bert_serving_ports, timeout=60_000) as old:
        assert_same(old.encode(["猫"]), tiny.expected(["猫"]))


def test_metrics_count_by_model(client, http):
    def texts():
        families = text_string_to_metric_families(http.get("/metrics").text)
        return next([sample.value for sample in one.samples] for one in families if one.name == "umekomi_model_texts")

    before = texts()
    client.rerank("猫", TEXTS[:5], model="rank")
    assert np.subtract(texts(), before).tolist() == [0, 5, 0]


def test_at_the_first_start_one_model_that_cannot_load_stops_the_server(tiny, tmp_path):
    checkpoints.bert_folder(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    command = [UMEKOMI_SERVER, "serve", "--port", "0", "--model", f"good={tiny.folder}", "--model", f"bad={tmp_path}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "the model bad can't be served: model.safetensors" in done.stderr

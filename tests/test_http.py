import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest
from langchain_openai import OpenAIEmbeddings
from prometheus_client.parser import text_string_to_metric_families

from support.corpus import SENTENCES, distinct
from support.processes import suspended, wait_for, workers
from support.reference import assert_same
from umekomi_server import Server


@pytest.fixture(scope="module")
def server(tiny):
    with Server(
        tiny.folder, precision="float32", http_port=0, max_message_bytes=200_000, max_reply_bytes=900_000
    ) as own:
        yield own


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.http_url, timeout=60) as http:
        yield http


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_the_openai_package_gets_the_native_clients_vectors_normalised(tiny, server, client, form):
    embeddings = openai.OpenAI(base_url=f"{server.http_url}/v1", api_key="unused").embeddings
    reply = embeddings.create(model="any", input=SENTENCES, dimensions=16, **form)
    assert_same([row.embedding for row in reply.data], client.encode(SENTENCES, dimensions=16, normalize=True))
    assert reply.usage.prompt_tokens == sum(map(len, tiny.tokenizer(SENTENCES)["input_ids"]))
    assert_same(
        [embeddings.create(model="any", input="猫", **form).data[0].embedding], client.encode(["猫"], normalize=True)
    )


def test_the_openai_package_understands_models_and_errors(tiny, server):
    api = openai.OpenAI(base_url=f"{server.http_url}/v1", api_key="unused")
    assert [model.id for model in api.models.list()] == [str(tiny.folder)]
    for given, message in [
        ([[1, 2]], "check_embedding_ctx_length=False"),
        ([1, 2], "token ids"),
        (["猫", None], r"input\[1\] is None"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message) as caught:
            api.embeddings.create(model="any", input=given)
        assert caught.value.type == "invalid_request_error"


def test_langchain_gets_the_native_clients_vectors(server, client):
    chain = OpenAIEmbeddings(
        model="any", base_url=f"{server.http_url}/v1", api_key="unused", check_embedding_ctx_length=False
    )
    assert_same(chain.embed_documents(SENTENCES), client.encode(SENTENCES, normalize=True))


def test_our_own_methods_take_the_clients_options(tiny, client, http):
    def post(method, **body):
        return http.post(f"/api/{method}", json=body).raise_for_status().json()

    assert_same(
        post("encode", texts=SENTENCES, pooling_layer=[0, 1], pooling_strategy="NONE")["vectors"],
        tiny.expected(SENTENCES, [0, 1], "NONE"),
    )
    assert_same(
        post("similarity", texts=SENTENCES, others=["猫"])["similarities"], client.similarity(SENTENCES, ["猫"])
    )
    assert post("similarity", texts="猫", others="猫")["similarities"] == pytest.approx(1)
    assert post("tokenize", texts="猫が")["results"]["morphemes"][0]["lemma"] == "猫"
    (words,) = post("encode_words", texts=["猫が"])["results"]
    assert (words["spans"], len(words["vectors"])) == ([[0, 1], [1, 2]], 2)


def test_bert_as_services_route(tiny, http):
    reply = http.post("/encode", json={"id": 123, "texts": SENTENCES, "is_tokenized": False}).json()
    assert (reply["id"], reply["status"]) == (123, 200)
    assert_same(reply["result"], tiny.expected(SENTENCES))
    assert http.get("/status/server").json()["server_version"] == "1.10.0"


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/api/encode", "{", 400, "not JSON"),
        ("/api/encode", "{}", 400, "missing a required argument: 'texts'"),
        ("/api/encode", '{"texts": ["\\ud800"]}', 400, "lone surrogate"),
        ("/api/encode", '{"texts": "猫", "progress": true}', 400, "no option 'progress'"),
        ("/api/encode", "[" * 100_000, 413, "nested"),
        ("/api/encode", " " * 300_000, 413, "--max-message-bytes"),
        ("/api/encode", json.dumps({"texts": [""] * 4000}), 413, "--max-reply-bytes"),
        ("/api/similarity", json.dumps({"texts": [""] * 1000}), 413, "--max-reply-bytes"),
        ("/api/rerank", json.dumps({"query": "a" * 1000, "texts": [""] * 1000}), 413, "--max-message-bytes"),
        ("/api/classify", '{"texts": "猫"}', 400, "no classification head"),
        ("/nowhere", "{}", 404, "/api/encode, /api/encode_words"),
    ],
    ids=range(11),
)
def test_errors_have_one_shape_and_name_the_cause(http, path, body, status, message):
    reply = http.post(path, content=body)
    assert reply.status_code == status
    assert message in reply.json()["error"]["message"]


def test_a_page_on_another_site_cannot_use_it(server, http):
    for headers, status in [
        ({"Origin": "https://example.com"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "example.com"}, 403),
        ({"Origin": server.http_url}, 200),
    ]:
        assert http.post("/api/encode", json={"texts": "猫"}, headers=headers).status_code == status


def test_metrics_count_by_stage(http):
    def samples():
        families = text_string_to_metric_families(http.get("/metrics").text)
        return {
            (sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples
        }

    before = samples()
    http.post("/api/encode", json={"texts": SENTENCES})
    after = samples()
    assert after["umekomi_texts_total",] - before["umekomi_texts_total",] == len(SENTENCES)
    assert all(
        after[key] > before[key] for key in [("umekomi_busy_seconds_total", stage) for stage in ("tokenizer", "model")]
    )


def test_work_for_a_caller_that_hung_up_is_dropped(server, client):
    body = json.dumps({"texts": distinct(300)})
    with suspended(workers(client, "model")[0]["pid"]):
        with socket.create_connection(("127.0.0.1", httpx.URL(server.http_url).port)) as caller:
            caller.sendall(
                f"POST /api/encode HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            wait_for(lambda: client.status()["queues"]["chunks"])
        wait_for(lambda: not client.status()["queues"]["chunks"], 20)


def test_health_fails_while_the_server_cannot_answer_and_the_gateway_is_supervised(server, client, http):
    assert http.get("/health").status_code == 200
    with suspended(server.pid):
        assert http.get("/health").status_code == 503
    for role in ("model", "http"):
        os.kill(workers(client, role)[0]["pid"], signal.SIGKILL)
        if role == "model":
            wait_for(lambda: http.get("/health").status_code == 503)
        wait_for(lambda role=role: [(w["restarts"], w["state"]) for w in workers(client, role)] == [(1, "idle")])
        assert httpx.get(f"{server.http_url}/health").status_code == 200


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_with_a_key_and_a_certificate_and_sigterm_in_the_middle(tiny, tmp_path):
    pem = tmp_path / "server.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", tmp_path / "key.pem", "-out", pem], check=True, capture_output=True)
    settings = {"auth": True, "key_file": tmp_path / "key", "tls_cert": pem, "tls_key": tmp_path / "key.pem"}
    with (
        Server(tiny.folder, precision="float32", http_port=0, **settings) as locked,
        locked.client() as client,
        httpx.Client(base_url=locked.http_url, verify=ssl.create_default_context(cafile=pem), timeout=60) as http,
    ):
        assert http.get("/health").status_code == 200
        assert {
            http.get(path, headers={"Authorization": "Bearer wrong"}).status_code
            for path in ("/metrics", "/api/status")
        } == {401}
        for path in ("/v1/embeddings", "/", "/models/any", "/models/any/", "/models/any/embed"):
            assert http.post(path, json={"input": "猫", "inputs": "猫"}).status_code == 401
        assert http.get("/info", headers={"Authorization": locked.bearer_key}).status_code == 200
        http.headers["Authorization"] = f"Bearer {locked.bearer_key}"
        texts = distinct(700) * 4  # more chunks than are in flight at once
        with ThreadPoolExecutor() as pool, suspended(workers(client, "model")[0]["pid"]):
            reply = pool.submit(http.post, "/api/encode", json={"texts": texts})
            wait_for(lambda: client.status()["queues"]["chunks"])
            os.kill(locked.pid, signal.SIGTERM)
            wait_for(lambda: not client.status()["healthy"])
            os.kill(workers(client, "model")[0]["pid"], signal.SIGCONT)
            assert_same(reply.result().json()["vectors"], tiny.expected(texts))


def test_schemathesis_finds_no_500(server, tmp_path):
    command = [Path(sysconfig.get_path("scripts"), "schemathesis"), "run", f"{server.http_url}/openapi.json"]
    flags = "--checks not_a_server_error --max-examples 25 --seed 0 --phases examples,coverage,fuzzing"
    flags += " --suppress-health-check filter_too_much"  # It throws away most of what it makes for a path's id.
    run = subprocess.run([*command, *flags.split()], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout

"""The routes of Text Embeddings Inference, Cohere and Ollama, over plain HTTP."""

import json
import math
import shutil
import subprocess

import httpx
import jsonschema
import numpy as np
import pytest
import torch
import transformers

from support import corpus
from support.corpus import LONG, SENTENCES
from support.reference import assert_same

EMBED, QUERY, TEXTS = "team/embed", "猫が走る", SENTENCES[:5]


@pytest.fixture(scope="module")
def client(team):
    with team.client(model=EMBED) as client:
        yield client


@pytest.fixture(scope="module")
def http(team):
    with httpx.Client(base_url=team.http_url, timeout=60) as http:
        yield http


@pytest.fixture(scope="module")
def post(http):
    """Each reply is checked against our own description of it."""
    paths = http.get("/openapi.json").json()["paths"]

    def post(path, status=200, model_in_path=None, **body):
        reply = http.post(f"/models/{model_in_path}{path}" if model_in_path else path, json=body)
        assert reply.status_code == status, reply.text
        described = paths[path]["post"]["responses"][str(status)]
        jsonschema.validate(reply.json(), described["content"]["application/json"]["schema"])
        return reply.json()

    return post


@pytest.fixture(scope="module")
def logits(team_models):
    def logits(name, *inputs):
        tokenizer = transformers.AutoTokenizer.from_pretrained(team_models[name])
        model = transformers.AutoModelForSequenceClassification.from_pretrained(team_models[name])
        return torch.cat(
            [model(**tokenizer(*one, return_token_type_ids=True, return_tensors="pt")).logits for one in inputs]
        ).detach()

    return logits


@pytest.fixture(scope="module")
def relevance(logits):
    return logits("rank", *[(QUERY, text) for text in TEXTS])[:, 0].sigmoid().tolist()


def best_first(scores):
    return [(at, pytest.approx(scores[at], abs=1e-4)) for at in np.argsort(scores)[::-1]]


def test_embed_takes_the_first_model_for_embedding_and_gives_a_list_even_for_one_text(post, client):
    assert_same(post("/embed", inputs=TEXTS), client.encode(TEXTS, normalize=True))
    assert_same(post("/", inputs="猫"), client.encode(["猫"], normalize=True))
    options = {"normalize": False, "dimensions": 8, "prompt_name": "document"}
    assert_same(post("/embed", inputs=TEXTS, **options), client.encode(TEXTS, **options))
    assert_same(post("/embed", model_in_path="rank", inputs=TEXTS), client.encode(TEXTS, model="rank", normalize=True))


def test_a_long_text_is_read_whole_unless_truncate_says_otherwise(post, client):
    assert_same(post("/embed", inputs=LONG), client.encode([LONG], normalize=True))
    truncated = client.encode([LONG], normalize=True, overflow="truncate")
    assert_same(post("/embed", inputs=LONG, truncate=True, truncation_direction="Right"), truncated)
    assert_same(
        [post("/v1/embeddings", model=EMBED, input=LONG, truncate_prompt_tokens=-1)["data"][0]["embedding"]], truncated
    )
    assert "inputs[1] has" in post("/embed", 413, inputs=["猫", LONG], truncate=False)["error"]


def test_embed_all_and_embed_sparse(post, client):
    assert_same(post("/embed_all", inputs=TEXTS), client.encode(TEXTS, pooling_layer=-1, pooling_strategy="NONE"))
    (expected,) = client.encode_sparse(["猫"], model="splade")
    for (got,) in (post("/embed_sparse", inputs="猫"), post("/", model_in_path="splade", inputs="猫")):
        assert [entry["index"] for entry in got] == expected.ids.tolist()
        assert_same([entry["value"] for entry in got], expected.weights)


def test_rerank_takes_the_cross_encoder_and_gives_sigmoids(post, relevance):
    for path in ("/rerank", "/"):
        assert [(one["index"], one["score"]) for one in post(path, query=QUERY, texts=TEXTS)] == best_first(relevance)
    (best,) = post("/rerank", query=QUERY, texts=TEXTS, top_n=1, raw_scores=True, return_text=True)
    assert best["text"] == TEXTS[np.argmax(relevance)]
    assert 1 / (1 + math.exp(-best["score"])) == pytest.approx(max(relevance), abs=1e-4)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_coheres_body(post, relevance, path):
    documents = [{"text": text, "url": "x"} for text in TEXTS]
    results = post(path, model="any", query=QUERY, documents=documents, top_n=3, return_documents=True)["results"]
    assert [(one["index"], one["relevance_score"]) for one in results] == best_first(relevance)[:3]
    assert [one["document"] for one in results] == [documents[one["index"]] for one in results]


def test_max_tokens_per_doc_cuts_each_document(post, logits):
    results = post("/v2/rerank", query=QUERY, documents=["猫と犬と猫と犬", "犬"], max_tokens_per_doc=3)["results"]
    expected = logits("rank", (QUERY, "猫と犬"), (QUERY, "犬"))[:, 0].sigmoid().tolist()
    assert [(one["index"], one["relevance_score"]) for one in results] == best_first(expected)


def test_our_own_rerank_keeps_its_scores_and_takes_top(post, client, logits):
    expected = best_first(logits("rank", *[(QUERY, text) for text in TEXTS])[:, 0].tolist())[:2]
    assert [one[:2] for one in client.rerank(QUERY, TEXTS, top=2, model="rank")] == expected
    results = post("/api/rerank", model="rank", query=QUERY, texts=TEXTS, top=2)["results"]
    assert [(one["position"], one["score"]) for one in results] == expected


def test_predict_takes_a_text_a_pair_or_a_batch(post, logits):
    names, found = ["良い", "<b>普通</b>", "悪い"], logits("label", ["猫"], ["猫", "犬"])

    def expected(scores):
        return [{"label": names[at], "score": score} for at, score in best_first(scores.tolist())]

    alone, pair = map(expected, found.softmax(1))
    assert post("/predict", inputs="猫") == post("/", model_in_path="label", inputs=["猫"]) == alone
    assert post("/predict", inputs=["猫", "犬"]) == pair
    assert post("/predict", inputs=[["猫"], ["猫", "犬"]]) == [alone, pair]
    assert post("/predict", inputs="猫", raw_scores=True) == expected(found[0])


def test_similarity(post, client):
    inputs = {"source_sentence": QUERY, "sentences": TEXTS}
    assert_same(post("/", inputs=inputs), client.similarity(QUERY, TEXTS))
    got = post("/similarity", inputs=inputs, parameters={"prompt_name": "document"})
    assert_same(got, client.similarity(QUERY, TEXTS, prompt_name="document"))


def test_tokenize_gives_every_token_once_with_its_words_bytes(post, team_models):
    tokenizer = transformers.AutoTokenizer.from_pretrained(team_models[EMBED])
    long, short, blank = post("/tokenize", model_in_path=EMBED, inputs=[LONG, " 猫とａ", ""])
    for tokens, text in [(long, LONG), (blank, "")]:
        assert [token["id"] for token in tokens] == tokenizer("クエリ: " + text)["input_ids"]
    assert [token["text"] for token in short if token["special"]] == ["[CLS]", "[SEP]"]
    assert [(one["start"], one["stop"]) for one in short if one["start"] is not None] == [(1, 4), (4, 7), (7, 10)]
    assert [token["text"] for token in post("/tokenize", inputs="猫と", add_special_tokens=False)[0]] == ["猫", "と"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/embed", {"input_type": "passage"}),
        ("/embed", {"model_in_path": f"{EMBED}:document"}),
        ("/api/embed", {"model": "any:search_document"}),
        ("/v1/embeddings", {"model": f"{EMBED}:document", "model_in_path": EMBED}),
        ("/embeddings", {"task": "retrieval.passage"}),
        ("/api/encode", {"model": f"{EMBED}:document", "normalize": True}),
    ],
)
def test_each_way_of_asking_for_a_prompt(post, client, path, body):
    field = "texts" if path == "/api/encode" else "inputs" if path == "/embed" else "input"
    reply = post(path, **body, **{field: ["猫"]})
    rows = (
        reply
        if path == "/embed"
        else reply.get("embeddings") or reply.get("vectors") or [reply["data"][0]["embedding"]]
    )
    assert_same(rows, client.encode(["猫"], prompt="文章: ", normalize=True))


def test_a_prefix_that_the_caller_adds_is_not_doubled_and_prompt_name_comes_first(post, client):
    expected = client.encode(["猫"], prompt="文章: ", normalize=True)
    assert_same(post("/embed", model=f"{EMBED}:document", inputs="文章: 猫"), expected)
    assert_same(post("/embed", model=f"{EMBED}:query", inputs="猫", parameters={"prompt_name": "document"}), expected)
    assert_same(client.encode(["猫"], input_type="document", normalize=True), expected)


def test_a_path_names_a_model_before_any_route_but_the_pages(http, post):
    assert (
        post("/v1/embeddings", input="猫")["model"]
        == post("/api/embed", model="any:latest", input="猫")["model"]
        == EMBED
    )
    assert http.get(f"/models/{EMBED}/v1/models/rank").json()["id"] == "rank"
    assert http.get("/models/rank/health").status_code == 200
    assert {http.get(f"/models/{rest}").status_code for rest in ("rank/", "rank/typo", "absent/health")} == {404}


def test_any_document_can_be_returned(http):
    document = {"text": "猫", "id": 2**70, "note": "\ud800"}
    reply = http.post(
        "/v2/rerank", content=json.dumps({"query": "猫", "documents": [document], "return_documents": True})
    )
    assert reply.json()["results"][0]["document"] == document


def test_a_model_without_prompts_reads_queries_as_any_text(post):
    assert post("/embed", model="rank:query", inputs="猫") == post("/embed", model="rank", inputs="猫")


@pytest.mark.parametrize(
    ("body", "status", "kind", "message"),
    [
        ({"inputs": []}, 400, "Empty", "inputs is empty"),
        ({}, 422, "Validation", "no inputs"),
        ({"inputs": [1, 2]}, 422, "Validation", "token ids"),
        ({"inputs": ["猫", None]}, 422, "Validation", "inputs[1] is None"),
        ({"inputs": "猫", "truncate": True, "truncation_direction": "Left"}, 422, "Validation", "must be right"),
        ({"inputs": "猫", "truncation_side": "left"}, 422, "Validation", "must be right"),
        ({"inputs": "猫", "truncate_prompt_tokens": 9}, 422, "Validation", "--max-seq-len"),
        ({"inputs": "猫", "output_dtype": "int8"}, 422, "Validation", "output_dtype would change"),
        ({"inputs": "猫", "input_type": "image"}, 422, "Validation", "choose from query, document"),
        ({"inputs": "猫", "model": "any:query", "input_type": "passage"}, 422, "Validation", "two prompts"),
        ({"inputs": "猫", "model_in_path": "absent"}, 404, "Validation", "'rank'"),
        ({"query": "猫", "texts": ["犬"], "model_in_path": EMBED}, 424, "Backend", "cross-encoder"),
    ],
)
def test_errors_have_teis_shape(post, body, status, kind, message):
    reply = post("/", status, **body)
    assert reply["error_type"] == kind and message in reply["error"]


def test_each_service_has_its_own_errors(post):
    assert "documents is empty" in post("/v2/rerank", 400, query="猫", documents=[])["message"]
    assert "'absent'" in post("/api/embed", 404, model="absent", input="猫")["error"]


def test_replies_validate_against_teis_own_schema(http):
    text = corpus.data("specs/tei-openapi.json").read_text()
    spec = json.loads(
        text,
        object_hook=lambda own: own | {"type": [own["type"], "null"]} if "type" in own and own.get("nullable") else own,
    )

    def check(reply, path, method="post"):
        described = spec["paths"][path][method]["responses"][str(reply.status_code)]
        jsonschema.validate(
            reply.json(), described["content"]["application/json"]["schema"] | {"components": spec["components"]}
        )
        return reply.status_code

    bodies = {path: {"inputs": TEXTS} for path in ("/embed", "/embed_all", "/embed_sparse", "/tokenize")}
    bodies["/predict"] = {"inputs": [[text] for text in TEXTS]}
    bodies["/rerank"] = {"query": QUERY, "texts": TEXTS, "return_text": True}
    bodies["/similarity"] = {"inputs": {"source_sentence": QUERY, "sentences": TEXTS}}
    for path, body in bodies.items():
        assert check(http.post(path, json=body), path) == 200
        assert check(http.post(path, json={}), path) == 422
    assert check(http.post("/embeddings", json={"input": TEXTS}), "/v1/embeddings") == 200
    assert check(http.post("/embeddings", json={"input": []}), "/v1/embeddings") == 400
    for name in ("label", "rank", EMBED, "splade"):
        assert check(http.get(f"/models/{name}/info"), "/info", "get") == 200


def test_our_own_replies_are_as_described(http, post):
    models = {"classify": "label", "tag": "tag", "encode_sparse": "splade"}
    for method in ("encode", "encode_words", "encode_chunks", "tokenize", "similarity", *models):
        for texts in (TEXTS, "猫"):
            assert post(f"/api/{method}", texts=texts, model=models.get(method))["tokens"] > 0
    for path, methods in http.get("/openapi.json").json()["paths"].items():
        if "get" in methods and path != "/metrics":
            described = methods["get"]["responses"]["200"]["content"]["application/json"]["schema"]
            jsonschema.validate(http.get(path.format(id=EMBED)).json(), described)


def test_one_model_by_its_id(http, client):
    assert http.get(f"/v1/models/{EMBED}:query").json()["fingerprint"] == client.status()["fingerprint"]
    assert http.get("/v1/models/absent").json()["error"]["code"] == "model_not_found"


def test_dify(http, post, client, relevance):
    info = http.get(f"/models/{EMBED}/info").json()
    assert (info["model_type"], info["max_input_length"]) == ({"embedding": {"pooling": "mean"}}, 64)
    assert info["max_client_batch_size"] > 1 and list(http.get("/models/rank/info").json()["model_type"]) == [
        "reranker"
    ]
    rows = post("/v1/embeddings", model_in_path=EMBED, input=TEXTS)["data"]
    assert_same([row["embedding"] for row in rows], client.encode(TEXTS, normalize=True))
    best = post("/rerank", model_in_path="rank", query=QUERY, texts=TEXTS, return_text=True)[0]
    assert best["text"] == TEXTS[np.argmax(relevance)]


def test_open_webui(post, client):
    expected = client.encode(TEXTS, prompt_name="document", normalize=True)
    assert_same(
        [row["embedding"] for row in post("/embeddings", model=EMBED, input=TEXTS, prompt="文章: ")["data"]], expected
    )
    assert_same(
        post("/api/embed", model=EMBED, input=TEXTS, input_type="document", keep_alive="5m")["embeddings"], expected
    )


def test_ragflow_compares_scores_across_calls(post, relevance):
    scores = {}
    for start in (0, 2, 4):
        ranks = post("/rerank", query=QUERY, texts=TEXTS[start : start + 2], raw_scores=False, truncate=True)
        scores |= {start + rank["index"]: rank["score"] for rank in ranks}
    assert [scores[at] for at in range(len(TEXTS))] == pytest.approx(relevance, abs=1e-4)


def test_elasticsearch_milvus_and_weaviate(post, client):
    assert len(post("/rerank", query=QUERY, texts=TEXTS, top_n=2)) == 2
    got = post("/", inputs=TEXTS, options={"wait_for_model": True, "use_gpu": False, "use_cache": True})
    assert_same(got, client.encode(TEXTS, normalize=True))


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_an_offer_of_http2_is_passed_over(team, client):
    command = ["curl", "-sS", "--noproxy", "*", "--http2", f"{team.http_url}/embed", "-d", '{"inputs": "猫"}']
    assert_same(json.loads(subprocess.check_output(command)), client.encode(["猫"], normalize=True))

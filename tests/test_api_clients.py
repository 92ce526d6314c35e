"""Other projects' clients, unmodified, against a real server. Each is imported in its test, as that takes seconds."""

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import spearmanr

from support import corpus
from support.corpus import SENTENCES
from support.reference import assert_same
from umekomi_server import Server

EMBED, QUERY, TEXTS = "team/embed", "猫が走る", SENTENCES[:5]


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    for name in ("HAYSTACK_TELEMETRY_ENABLED", "ANONYMIZED_TELEMETRY", "LANGSMITH_TRACING"):
        monkeypatch.setenv(name, "False")


@pytest.fixture(scope="module")
def url(team):
    return team.http_url


@pytest.fixture(scope="module")
def client(team):
    with team.client(model=EMBED) as client:
        yield client


@pytest.fixture(scope="module")
def vectors(client):
    return client.encode(TEXTS, normalize=True)


@pytest.fixture(scope="module")
def documents(client):
    return client.encode(TEXTS, normalize=True, prompt_name="document")


@pytest.fixture(scope="module")
def ranks(client):
    found = client.rerank(QUERY, TEXTS, model="rank")
    return [(one.text, pytest.approx(expit(one.score), abs=1e-4)) for one in found]


def test_huggingface_hub(url, client, vectors, documents):
    from huggingface_hub import InferenceClient

    api = InferenceClient(model=url, token="unused")
    assert_same(api.feature_extraction(TEXTS[0]), vectors[:1])
    assert_same(
        api.feature_extraction(TEXTS, prompt_name="document", truncate=True, truncation_direction="right"), documents
    )
    assert_same(api.sentence_similarity(QUERY, TEXTS), client.similarity(QUERY, TEXTS))


def test_llama_index(url, vectors, documents, ranks):
    from llama_index.core.schema import NodeWithScore, TextNode
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding
    from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference
    from llama_index.postprocessor.tei_rerank import TextEmbeddingInference

    assert_same(TextEmbeddingsInference(model_name="any", base_url=url).get_text_embedding_batch(TEXTS), vectors)
    like = OpenAILikeEmbedding(model_name=f"{EMBED}:document", api_base=f"{url}/v1", api_key="unused")
    assert_same(like.get_text_embedding_batch(TEXTS), documents)
    nodes = [NodeWithScore(node=TextNode(text=text)) for text in TEXTS]
    found = TextEmbeddingInference(base_url=url, top_n=3).postprocess_nodes(nodes, query_str=QUERY)
    assert [(node.text, node.score) for node in found] == ranks[:3]


def test_haystack(url, client, vectors, ranks):
    from haystack import Document
    from haystack_integrations.components.embedders import huggingface_api as embedders
    from haystack_integrations.components.rankers.huggingface_api import HuggingFaceTEIRanker

    given = [Document(content=text) for text in TEXTS]
    embedder = embedders.HuggingFaceAPIDocumentEmbedder("text_embeddings_inference", {"url": url}, normalize=True)
    assert_same([document.embedding for document in embedder.run(given)["documents"]], vectors)
    found = HuggingFaceTEIRanker(url=url).run(QUERY, given)["documents"]
    assert [(document.content, document.score) for document in found] == ranks
    sparse = embedders.HuggingFaceTEISparseTextEmbedder(api_base_url=url).run(QUERY)["sparse_embedding"]
    assert sparse.indices == client.encode_sparse(QUERY, model="splade").ids.tolist()


def test_cohere(url, ranks):
    import cohere
    from langchain_cohere import CohereRerank

    for api in (cohere.Client("unused", base_url=url), cohere.ClientV2("unused", base_url=url)):
        found = api.rerank(model="rank", query=QUERY, documents=TEXTS, top_n=3).results
        assert [(TEXTS[one.index], one.relevance_score) for one in found] == ranks[:3]
    found = CohereRerank(model="any", cohere_api_key="unused", base_url=url).rerank(TEXTS, QUERY)
    assert [(TEXTS[one["index"]], one["relevance_score"]) for one in found] == ranks[:3]


def test_ollama(url, vectors, documents):
    import ollama
    from langchain_ollama import OllamaEmbeddings

    assert_same(ollama.Client(url).embed(EMBED, TEXTS, truncate=True).embeddings, vectors)
    assert_same(OllamaEmbeddings(model=f"{EMBED}:document", base_url=url).embed_documents(TEXTS), documents)
    with pytest.raises(ollama.ResponseError, match="no model is served as 'absent'"):
        ollama.Client(url).embed("absent", TEXTS)


def test_chroma(url, vectors):
    from chromadb.utils.embedding_functions import HuggingFaceEmbeddingServer

    assert_same(HuggingFaceEmbeddingServer(f"{url}/embed")(TEXTS), vectors)


def test_pymilvus(url, vectors, ranks):
    from pymilvus.model.dense.tei import TEIEmbeddingFunction
    from pymilvus.model.reranker.tei import TEIRerankFunction

    assert_same(TEIEmbeddingFunction(f"{url}/models/{EMBED}").encode_documents(TEXTS), vectors)
    assert [(one.text, one.score) for one in TEIRerankFunction(url)(QUERY, TEXTS)] == ranks


def test_mteb_gets_our_own_figure_on_jsts():
    import mteb
    from datasets import Dataset, DatasetDict
    from mteb.models import OpenAIAPIEncodeWrapper

    rows = corpus.json_lines("jglue/jsts-valid.jsonl")
    columns = {name: [row[name] for row in rows] for name in ("sentence1", "sentence2")}
    scores = [row["label"] for row in rows]
    task = mteb.get_task("JSTS")
    task.dataset, task.data_loaded = DatasetDict(validation=Dataset.from_dict(columns | {"score": scores})), True
    with Server(http_port=0) as server, server.client() as client:
        model = OpenAIAPIEncodeWrapper(f"{server.http_url}/v1", client.status()["name"], max_length=512)
        (result,) = mteb.evaluate(model, [task], cache=None, co2_tracker=False, show_progress_bar=False)
        first, second = (client.encode(texts, normalize=True) for texts in columns.values())
    assert result.get_score() == pytest.approx(spearmanr(np.sum(first * second, 1), scores).statistic, abs=1e-4)
    assert round(result.get_score(), 3) == 0.778

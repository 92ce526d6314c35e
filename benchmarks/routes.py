"""Other services' routes, and `encode_chunks`, each beside the client's call that reads the same tokens."""

import httpx
import orjson

from benchmarks import workloads
from benchmarks.interfaces import over_command_line, with_head
from benchmarks.measuring import compare, latency, rate
from umekomi_server import Server

QUERY = "猫の飼い方"


def run(arguments):
    served = [f"base={with_head(workloads.model(arguments.model))}", f"sparse={workloads.model('splade')}"]
    with (
        Server(served, http_port=0, pooling_layer=[-1], precision=arguments.precision) as server,
        server.client() as client,
        httpx.Client(base_url=f"{server.http_url}/models/", timeout=600) as http,
    ):

        def post(path, body, model="base"):
            return lambda texts: orjson.loads(http.post(model + path, json=body(texts)).raise_for_status().content)

        def inputs(texts):
            return {"inputs": texts}

        def measure(kind, ways, singly=True):
            size = round(workloads.bulk_size(kind) * arguments.scale)
            batches = workloads.batches(kind, size, arguments.rounds)
            medians = compare(f"{kind} texts", {name: rate(way) for name, way in ways.items()}, batches)
            base, *others = medians
            print("  " + ", ".join(f"{name} {medians[name] / medians[base]:.0%}" for name in others))
            if singly:
                few = workloads.batches(kind, 20, arguments.rounds)
                compare("one text", {name: latency(way) for name, way in ways.items()}, few, "ms")

        measure(
            "short",
            {
                "encode": client.encode,
                "/embed": post("/embed", inputs),
                "/embed_all": post("/embed_all", inputs),
                "/embeddings": post("/embeddings", lambda texts: {"input": texts}),
                "/api/embed": post("/api/embed", lambda texts: {"input": texts}),
                "/predict": post("/predict", lambda texts: inputs([[text] for text in texts])),
                "/similarity": post(
                    "/similarity", lambda texts: inputs({"source_sentence": QUERY, "sentences": texts})
                ),
                "/tokenize": post("/tokenize", inputs),
                "encode_chunks": client.encode_chunks,
            },
        )
        measure(
            "short",
            {
                "encode of the pairs": lambda texts: client.encode([[QUERY, text] for text in texts]),
                "/rerank": post("/rerank", lambda texts: {"query": QUERY, "texts": texts, "return_text": True}),
                "/v2/rerank": post("/v2/rerank", lambda texts: {"query": QUERY, "documents": texts}),
            },
        )
        measure(
            "short",
            {
                "encode_sparse": lambda texts: client.encode_sparse(texts, model="sparse"),
                "/embed_sparse": post("/embed_sparse", inputs, "sparse"),
            },
        )
        chunking = {
            "encode": client.encode,
            "encode_chunks": client.encode_chunks,
            "/api/encode_chunks": post("/api/encode_chunks", lambda texts: {"texts": texts}),
            "command line": lambda texts: over_command_line(server.address, texts, "encode-chunks", ".parquet"),
        }
        measure("long", chunking, singly=False)

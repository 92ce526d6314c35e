"""What only a real GPU shows: CUDA graphs, each architecture at its real width, and running out of memory."""

import numpy as np
import pytest
import torch
import transformers

from support import checkpoints, reference
from support.corpus import LONG, SENTENCES
from umekomi import ServerError
from umekomi_server import Embedder

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
BASE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072, "max_position_embeddings": 514}
SMALL = BASE | {"hidden_size": 384, "intermediate_size": 1536}
DEBERTA = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"], "conv_kernel_size": 3}


QWEN3 = BASE | {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
GEMMA = BASE | {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 256, "intermediate_size": 1152}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("Bert", BASE | {"num_hidden_layers": 12}),
        ("XLMRoberta", SMALL | {"pad_token_id": 0}),
        ("ModernBert", BASE | {"pad_token_id": 0}),
        ("ModernBert", BASE | {"pad_token_id": 0, "intermediate_size": 1152, "mlp_bias": True}),
        ("DebertaV2", BASE | DEBERTA),
        ("Qwen3", QWEN3),
        ("Gemma3Text", GEMMA | {"use_bidirectional_attention": True, "sliding_window": 64}),
    ],
)
def test_each_architecture_matches_float32_in_batches_of_every_size(tmp_path, kind, changes):
    model = checkpoints.bert_folder(tmp_path, model_class=getattr(transformers, f"{kind}Model"), **changes)
    texts = [*SENTENCES, LONG[:300]]
    strategies = [name for name in reference.STRATEGIES if name != "CLS_POOLED" or getattr(model, "pooler", None)]
    with Embedder(tmp_path) as embedder:
        assert embedder.status()["precision"].startswith("float16 (Triton")
        assert type(embedder.engine.model.encoder).__name__ == "GraphedEncoder"
        outputs = [reference.outputs(model, result.ids) for result in embedder.tokenize(texts)]
        for count in (1, 3, 13, 40, 128):
            chosen = np.random.default_rng(count).integers(len(texts), size=count)
            for layers, strategy in zip(reference.LAYERS * 2, strategies):
                options = {"pooling_strategy": strategy} | (
                    {} if strategy == "CLS_POOLED" else {"pooling_layer": layers}
                )
                expected = [reference.pooled(outputs[at], layers, strategy) for at in chosen]
                reference.assert_accurate(embedder.encode([texts[at] for at in chosen], **options), expected, "float16")


def test_a_full_gpu_gives_right_vectors_or_an_error_and_then_recovers(tmp_path):
    model = checkpoints.bert_folder(tmp_path, **BASE)
    texts = [LONG[:300] + " " * count for count in range(12)]

    def leave(free):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + free) / torch.cuda.mem_get_info()[1])

    with Embedder(tmp_path, precision="float32") as embedder:
        expected = [reference.pooled(reference.outputs(model, embedder.tokenize(texts[0]).ids))] * len(texts)
        try:
            leave(30 << 20)
            failures = torch.cuda.memory_stats()["num_ooms"]
            reference.assert_same(embedder.encode(texts), expected)
            assert torch.cuda.memory_stats()["num_ooms"] > failures
            leave(0)
            with pytest.raises(ServerError, match="doesn't fit in the GPU's free memory"):
                embedder.encode(texts, pooling_layer=[-1] * 64, pooling_strategy="NONE")
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        reference.assert_same(embedder.encode(texts), expected)

"""The texts and the generated models."""

import atexit
import functools
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import gpu
from umekomi_server import Server
from umekomi_server.settings import DEFAULT_MODEL

_GENERATE = """
import json, sys, torch, transformers
torch.manual_seed(0)
transformers.logging.disable_progress_bar()
config = transformers.AutoConfig.for_model(**json.loads(sys.argv[2]))
kind = getattr(transformers, (config.architectures or ["AutoModel"])[0])
model = kind(config) if config.architectures else kind.from_config(config)
if "MaskedLM" in kind.__name__:  # About 200 of a sentence's entries are then above zero, as in a trained SPLADE.
    model.cls.predictions.bias.data.fill_(-3.4 * config.initializer_range * config.hidden_size**0.5)
model.save_pretrained(sys.argv[1])
"""
_GENERATE_STATIC = """
import sys, transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[2]).backend_tokenizer
tokenizer.no_truncation()
SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_dim=1024)]).save(sys.argv[1])
"""
TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 32}
RURI_V3 = {"model_type": "modernbert", "num_hidden_layers": 25, "intermediate_size": 3072, "pad_token_id": 0}
RURI_V3 |= {"bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3, "max_position_embeddings": 512}
DEBERTA = {"model_type": "deberta-v2", "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
DEBERTA |= {"intermediate_size": 3072, "relative_attention": True, "position_buckets": 256, "share_att_key": True}
DEBERTA |= {"pos_att_type": ["p2c", "c2p"], "norm_rel_ebd": "layer_norm", "position_biased_input": False}
DEBERTA |= {"conv_kernel_size": 3, "conv_act": "gelu"}
QWEN3 = {"model_type": "qwen3", "hidden_size": 1024, "num_hidden_layers": 28, "intermediate_size": 3072}
QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
# How each generated model differs from BERT-base.
GENERATED = {
    "mecab": {},
    "jumanpp": {},
    "tiny": TINY,
    "tiny-jumanpp": TINY,
    "tiny-classifier": TINY | {"architectures": ["BertForSequenceClassification"]},
    "tiny-tagger": TINY | {"architectures": ["BertForTokenClassification"], "id2label": {0: "O", 1: "B-名"}},
    "tiny-splade": TINY | {"architectures": ["BertForMaskedLM"]},
    "tagger": {"architectures": ["BertForTokenClassification"], "id2label": {0: "O", 1: "B-名"}},
    "splade": {"architectures": ["BertForMaskedLM"]},
    "other-tiny": TINY | {"initializer_range": 0.1},
    "modernbert": RURI_V3,
    "deberta": DEBERTA,
    "qwen3": QWEN3,
    "static": None,  # a table of 1,024 columns, with the default model's tokenizer
}


def data(name):
    if "UMEKOMI_DATA" not in os.environ:
        sys.exit("set UMEKOMI_DATA to the folder of public data; docs/performance.md lists its files")
    return Path(os.environ["UMEKOMI_DATA"], name)


def jsts(split):
    return [json.loads(line) for line in data(f"jglue/jsts-{split}.jsonl").read_bytes().splitlines()]


@functools.cache
def texts(kind):
    if kind == "short":
        found = [row[side] for row in jsts("train") for side in ("sentence1", "sentence2")]
    elif kind == "full":  # Each is cut to 512 tokens.
        joined = "".join(texts("long"))
        found = [joined[start : start + 1000] for start in range(0, len(joined) - 1000, 100)]
    else:
        articles = json.loads(data("jglue/jsquad-valid.json").read_bytes())["data"]
        found = [part["context"].partition(" [SEP] ")[2] for article in articles for part in article["paragraphs"]]
    distinct = list(dict.fromkeys(found))
    random.Random(0).shuffle(distinct)
    return distinct


def endless(kind):
    """Texts come round again only when all have been used, and then with more spaces after them.

    The client would send a repeated text only once. The spaces make it a new one there, with the same tokens.
    """
    return (text + " " * (turn % 64) for turn in itertools.count() for text in texts(kind))


def batches(kind, size, rounds):
    """One more than `rounds`."""
    source = endless(kind)
    return [list(itertools.islice(source, size)) for _ in range(rounds + 1)]


def bulk_size(kind):
    """A few seconds of work."""
    return {"short": (1000, 200_000), "long": (128, 30_000), "full": (24, 5000)}[kind][bool(gpu())]


@functools.cache
def scratch():
    folder = tempfile.mkdtemp(prefix="umekomi-benchmark-")
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


@functools.cache
def model(name):
    """A generated model has Kyoto's vocabulary if its name ends in `jumanpp`, and otherwise Tohoku's."""
    if name not in GENERATED:
        return name
    folder = scratch() / name
    if name == "static":
        subprocess.run([sys.executable, "-c", _GENERATE_STATIC, folder, DEFAULT_MODEL], check=True)
        return str(folder)
    shutil.copytree(
        data(f"vocab/{'kyoto' if name.endswith('jumanpp') else 'tohoku-v3'}"), folder, copy_function=shutil.copyfile
    )
    folder.chmod(0o755)
    shape = {"model_type": "bert", "vocab_size": 32768, **GENERATED[name]}
    subprocess.run([sys.executable, "-c", _GENERATE, folder, json.dumps(shape)], check=True)
    return str(folder)


def server(arguments, name=None, **settings):
    """With all layers run, as the peers run them."""
    return Server(model(name or arguments.model), pooling_layer=[-1], **{"precision": arguments.precision, **settings})

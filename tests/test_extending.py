"""The examples of docs/architecture.md work as it says: one new file and one line, in a copy of the server."""

import re
import shutil
from pathlib import Path

import msgpack
import numpy as np
import pytest
import transformers

import umekomi_server
from support import checkpoints, reference
from support.corpus import LONG, SENTENCES
from umekomi.calls import Call
from umekomi_server import Server
from umekomi_server.outputs import planner
from umekomi_server.spec.model_spec import ModelSpec

GUIDE = (Path(__file__).parent.parent / "docs/architecture.md").read_text("utf-8")
EXAMPLE = re.compile(r"```python\n# (\S+)\n(.*?)```\s+Add this to `(\w+)` in `(\S+)`.*?```text\n(.*?)```", re.DOTALL)
# No test machine has the guide's device, so the CPU stands in for two of them.
AS_IF_TWO = """
    def __init__(self, name):
        super().__init__("cpu")

    pace = Device.pace._replace(first_batch_tokens=123)


torch.xpu.device_count = lambda: 2
"""


@pytest.fixture
def follow_the_guide(tmp_path, monkeypatch):
    """A server's processes then import the copy."""
    package = shutil.copytree(Path(umekomi_server.__file__).parent, tmp_path / "copy/umekomi_server")
    monkeypatch.setenv("PYTHONPATH", str(package.parent))

    def follow(wanted_table, more_code=""):
        ((file, code, table, table_file, line),) = (one for one in EXAMPLE.findall(GUIDE) if one[2] == wanted_table)
        (package / file).write_text(code + more_code)
        registry = package / table_file
        registry.write_text(registry.read_text().replace(f"{table} = {{\n", f"{table} = {{\n{line}"))

    return follow


def test_a_new_kind_of_output(follow_the_guide, tiny):
    follow_the_guide("OUTPUTS")
    texts = [*SENTENCES, LONG * 20]
    with Server(tiny.folder, precision="float32") as server, server.client() as client:
        lengths = client.run(Call.over("lengths", texts, lambda answer: answer.array, {}))
        vectors = [*tiny.expected(SENTENCES, [-1]), client.encode(texts[-1], pooling_layer=-1)]
    reference.assert_same(lengths, np.linalg.norm(vectors, axis=1, keepdims=True))


def test_a_new_architecture(follow_the_guide, tmp_path):
    follow_the_guide("ARCHITECTURES")
    model = checkpoints.bert_folder(
        tmp_path / "model", model_class=transformers.ElectraForPreTraining, embedding_size=64
    )
    with Server(tmp_path / "model", device="cpu") as server, server.client() as client:
        used = client.status()["precision"]
        assert used.endswith(("(Numba)", "(oneDNN)"))
        outputs = [reference.outputs(model.electra, result.ids) for result in client.tokenize(SENTENCES)]
        reference.assert_accurate(client.encode(SENTENCES), list(map(reference.pooled, outputs)), used)


def test_a_new_device(follow_the_guide, tiny):
    follow_the_guide("DEVICES", AS_IF_TWO)
    with Server(tiny.folder, tokenizers=1) as server, server.client() as client:
        status = client.status()
        assert (status["device"], status["precision"]) == ("xpu:0,xpu:1", "float32 (torch)")
        assert [worker["batch_tokens"] for worker in status["workers"] if worker["role"] == "model"] == [123, 123]
        reference.assert_same(client.encode(SENTENCES), tiny.expected(SENTENCES))


def test_a_method_that_the_server_lacks_is_refused_with_those_that_it_has(client):
    with pytest.raises(ValueError, match="method is 'lengths'; it must be one of encode, "):
        client.run(Call.over("lengths", ["猫"], lambda answer: answer.array, {}))
    with pytest.raises(ValueError, match="method is 'sparse'"):  # from a later client, with an option of its own
        planner(ModelSpec(4, 8, 16))(msgpack.packb(("sparse", {"top": 3})))

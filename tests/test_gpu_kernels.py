"""The Triton kernels, on a GPU where there is one and in Triton's interpreter elsewhere."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from support import architectures, checkpoints, reference
from support.corpus import LONG, SENTENCES
from support.float16 import EmulatedOps, EmulatedSplitOps
from umekomi import ServerError
from umekomi_server import Embedder
from umekomi_server.model import probe
from umekomi_server.model.batch import Inputs
from umekomi_server.model.devices import DEVICES
from umekomi_server.model.devices.attention import AttentionSpec
from umekomi_server.model.devices.base import Device
from umekomi_server.model.devices.ops import Activation, Ops
from umekomi_server.model.precision import Precision

gpu = pytest.importorskip("umekomi_server.model.devices.cuda.ops")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, on infinities.
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
SHALLOW = {"num_hidden_layers": 2, "hidden_size": 96, "num_attention_heads": 3}


class InterpretedTriton(Device):
    """Runs the GPU's operations on the CPU."""

    def __init__(self, name):
        super().__init__("cpu")

    @classmethod
    def available(cls):
        return ["cpu"]

    def fast_precisions(self, asked, architecture):
        return [Precision.FLOAT16]

    def ops(self, precision):
        return gpu.TritonOps(self.torch_device)


@pytest.fixture(autouse=True)
def triton_is_the_fast_path(monkeypatch):
    monkeypatch.setitem(DEVICES, "cpu", f"{__name__}:InterpretedTriton")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in architectures.ARCHITECTURES),
        ("ModernBERT", {"intermediate_size": 48, "hidden_size": 72}),  # too narrow for the kernels' tiles
    ],
)
def test_packed_texts_match_transformers_one_at_a_time(tmp_path, name, changes):
    model = architectures.save(tmp_path, name, **{"num_hidden_layers": 2, **changes})
    texts = [*SENTENCES[:5], LONG[:140], "", LONG[:80]]
    with Embedder(tmp_path) as embedder:
        assert embedder.status()["precision"] == "float16 (Triton)"
        outputs = [reference.outputs(model, result.ids) for result in embedder.tokenize(texts)]
        for layers, strategy in [([-1, 0], "NONE"), ([0], "REDUCE_MEAN_MAX")]:
            got = embedder.encode(texts, pooling_layer=layers, pooling_strategy=strategy)
            reference.assert_accurate(
                got, [reference.pooled(output, layers, strategy) for output in outputs], "float16"
            )


def test_padding_stays_finite_and_cannot_reach_a_text():
    qkv = torch.randn(40, 3 * 32, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.float16)
    table = torch.zeros(5, 40, dtype=torch.int32, device=DEVICE)
    table[4, :10] = 10
    attention = gpu.TritonOps(DEVICE).attention(AttentionSpec(1, 32))
    assert attention(qkv, Inputs.of(table, [])).isfinite().all()
    qkv[10:] = float("inf")
    got = attention(qkv, Inputs.of(table, []))[:10]
    query, key, value = qkv[:10].double().split(32, 1)
    torch.testing.assert_close(got.double(), (query @ key.T / 32**0.5).softmax(1) @ value, atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    "step",
    [
        *["linear", "gelu", "gated", "gated silu", "gated tanh_gelu", "narrow gelu", "narrow gated"],
        *[
            "add_norm",
            "pre_norm",
            "rms pre_norm",
            "attention",
            "local attention",
            "causal attention",
            "relative attention",
        ],
    ],
)
def test_the_emulation_rounds_as_the_kernels_do(step):
    """A rounding that one of the two lacked would change the last bit of a quarter of the values, or more."""
    torch.manual_seed(0)
    x, residual, weight, bias = (
        torch.randn(70, 192).half(),
        torch.randn(70, 192),
        torch.randn(128, 192),
        torch.randn(192),
    )
    table = torch.zeros(5, 70, dtype=torch.int32)
    table[2], table[4] = torch.arange(70), 70
    angles, gains, relative = torch.randn(70, 16), torch.randn(5, 32), torch.randn(2, 139, 2, 32)

    def run(ops):
        own, stream = x.to(ops.device, copy=True), residual.to(ops.device)
        if step == "add_norm":
            return ops.add_norm(bias, bias, 1e-5)(own, stream.half())
        if "pre_norm" in step:
            return ops.pre_norm(bias, bias * ("rms" not in step), 1e-5, "rms" in step)(stream, own)[1]
        if "attention" in step:
            rotary = ops.to_device(torch.stack([angles.cos(), angles.sin()], 1))
            spec = {
                "attention": AttentionSpec(2, 32),
                "local attention": AttentionSpec(2, 32, 40, rotary),
                "causal attention": AttentionSpec(4, 32, None, rotary, 4, True, 0.1, ops.to_device(gains), 1e-6),
                "relative attention": AttentionSpec(2, 32, relative=relative),
            }[step]
            return ops.attention(spec)(own, Inputs.of(table.to(ops.device), [(70, 1)]))
        build = ops.gated_linear if "gated" in step else ops.linear
        units = 96 if "narrow" in step else 128
        name = {"linear": "none", "gated": "gelu"}.get(step.split()[-1], step.split()[-1])
        return build(weight[:units] / 14, bias[:units], Activation[name.upper()])(own)

    real, emulated = run(gpu.TritonOps(DEVICE)).cpu(), run(EmulatedOps(torch.device("cpu")))
    assert real.dtype == emulated.dtype and (real == emulated).float().mean() > 0.95


@pytest.mark.parametrize(("tokens", "width", "units"), [(1, 32, 64), (70, 45, 97), (513, 96, 130)])
def test_a_split_layer_and_its_emulation_are_a_hundred_times_nearer_to_float64_than_float16_is(tokens, width, units):
    torch.manual_seed(tokens)
    x, weight, bias = torch.randn(tokens, width), torch.randn(width, units).T / 8, torch.randn(units)
    assert not weight.is_contiguous()  # as in some checkpoints that were converted from TensorFlow
    expected = x.double() @ weight.double().T + bias
    rounded = x.half().double() @ weight.half().double().T + bias
    for ops in (gpu.SplitOps(DEVICE), EmulatedSplitOps(torch.device("cpu"))):
        got = ops.linear(weight, bias)(x.to(ops.device)).cpu()
        assert (got - expected).abs().max() < (rounded - expected).abs().max() / 100


def test_a_split_layer_takes_values_beyond_float16s_range():
    torch.manual_seed(0)
    x, weight = torch.randn(3, 64) * torch.tensor([[1], [1e5], [1e12]]), torch.randn(64, 64) / 8
    for ops in (gpu.SplitOps(DEVICE), EmulatedSplitOps(torch.device("cpu"))):
        got = ops.linear(weight, torch.zeros(64))(x.to(ops.device)).cpu()
        assert reference.cosines(got, x.double() @ weight.double().T).min() > 1 - 1e-10


@pytest.mark.parametrize("kind", ["Bert", "ModernBert"])
def test_a_model_that_multiplies_rounding_has_its_first_layers_split(tmp_path, monkeypatch, kind):
    """In the first layer, two units nearly cancel each other, and float16 rounds off what is left."""
    monkeypatch.setattr(InterpretedTriton, "probe_tokens", 40)
    changes = SHALLOW | {"num_hidden_layers": 3, "pad_token_id": 0}
    model = checkpoints.bert_folder(tmp_path, model_class=getattr(transformers, f"{kind}Model"), **changes)
    with Embedder(tmp_path) as embedder:
        assert embedder.status()["precision"] == "float16 (Triton)"
    if kind == "Bert":
        values, output = model.encoder.layer[0].attention.self.value, model.encoder.layer[0].attention.output.dense
        values.bias.data[1] = values.bias.data[0]
    else:
        values, output = model.layers[0].attn.Wqkv, model.layers[0].attn.Wo
    rows = values.weight.data[-SHALLOW["hidden_size"] :]
    rows[1] = rows[0] * 1.001
    output.weight.data[:, 0] *= 3000
    output.weight.data[:, 1] = -output.weight.data[:, 0]
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    with Embedder(tmp_path) as embedder:
        assert embedder.status()["precision"] == "float16 (Triton, first 1 of 3 layers split)"
        expected = [reference.outputs(model, result.ids) for result in embedder.tokenize(SENTENCES[:4])]
        got = embedder.encode(SENTENCES[:4], pooling_layer=[0, -1], pooling_strategy="NONE")
    reference.assert_accurate(got, [reference.pooled(output, [0, -1], "NONE") for output in expected], "float16")


def test_tokens_that_overflow_do_not_help_a_model_through_the_probe():
    good, bad, overflowed = [1.0] * 1000, [0.9999] * 10, [float("nan")] * 4000
    verdicts = [
        probe.is_passed(torch.tensor(each)) for each in (good + overflowed, good + bad + overflowed, overflowed)
    ]
    assert verdicts == [True, False, False]


def test_a_poisoned_text_is_computed_in_float32_or_fails_alone_and_spoils_no_neighbour(tmp_path):
    model = checkpoints.bert_folder(tmp_path, **SHALLOW)
    entries, table = checkpoints.vocabulary(), model.embeddings.word_embeddings.weight.data
    table[entries.index("毒")] *= 1e7  # too large for float16 alone
    table[entries.index("死")] = float("inf")
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    texts = ["猫", "毒", "バスが来た。"]
    with Embedder(tmp_path) as embedder:
        assert embedder.status()["precision"] == "float16 (Triton)"
        expected = [reference.pooled(reference.outputs(model, result.ids)) for result in embedder.tokenize(texts)]
        reference.assert_accurate(embedder.encode(texts), expected, "float16")
        with pytest.raises(ServerError, match=r"texts\[2\] has a vector that is not finite"):
            embedder.encode(["猫", "犬", "死", "猫"])


class WithoutActivations(Ops):
    def linear(self, weight, bias, activation=None):
        return super().linear(weight, bias)


class Faulty(InterpretedTriton):
    def fast_precisions(self, asked, architecture):
        return [Precision.FLOAT16, Precision.FLOAT32]

    def ops(self, precision):
        return {Precision.FLOAT32: WithoutActivations(self.torch_device)}[precision]


def test_a_fast_path_that_is_off_or_cannot_run_gives_way_to_float32(tiny, monkeypatch):
    monkeypatch.setitem(DEVICES, "cpu", f"{__name__}:Faulty")
    with Embedder(tiny.folder, device="cpu") as embedder:
        assert embedder.status()["precision"] == "float32 (torch)"
        reference.assert_same(embedder.encode(SENTENCES), tiny.expected(SENTENCES))


@pytest.mark.parametrize("capability", ["80", "89", "90", "120"], ids=["A100", "L4", "H100", "RTX 50"])
def test_the_kernels_compile_which_the_interpreter_does_not_show(tmp_path, capability):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    program = Path(__file__).parent / "support/compile_kernels.py"
    assert (
        subprocess.check_output([sys.executable, program, capability], env=environment, text=True).split()
        == ["cubin"] * 7
    )

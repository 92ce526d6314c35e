"""Compiles each kernel to machine code for the compute capability that is given, which needs no GPU."""

import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from umekomi_server.model.devices.cuda import kernels

SIZES = {"WIDTH": 768, "LANES": 1024, "HEAD": 64, "QUERIES": 64, "KEYS": 32, "INNER": 3072, "TILE": 128, "STEP": 64}
SIZES |= {"ROW": 1280, "HEADS": 16, "HALF": 32, "HEAD_LANES": 16, "HALF_LANES": 32, "HEADS_PER_KEY": 3}
SIZES |= {"GATED": True, "RMS": True, "A": -2.3, "B": -0.1, "C": 0.0}
TYPES = dict.fromkeys(["starts", "ends", "positions"], "*i32") | dict.fromkeys(["rotary", "gains", "largest"], "*fp32")
TYPES |= dict.fromkeys(["tokens", "before", "after", "distances"], "i32") | {"eps": "fp32", "scale": "fp32"}
FLOAT32 = dict.fromkeys(["x", "qkv", "relative", "out"], "*fp32")
PLAIN_ATTENTION = {"LANES": 64, "relative": None}
# Each has a kernel, and its types and constants where they are not those above.
CASES = [
    (kernels.add_norm, {}, {}),
    (kernels.rotate, {}, {}),
    (kernels.activated_linear, {}, {}),
    (kernels.split_linear, FLOAT32, {}),
    (kernels.attention, {}, PLAIN_ATTENTION),
    (kernels.attention, FLOAT32, PLAIN_ATTENTION | {"HEAD": 48}),
    (kernels.attention, {}, {"LANES": 64, "HEADS_PER_KEY": 1}),
]
assert {case[0] for case in CASES} == {
    found for found in vars(kernels).values() if isinstance(found, triton.JITFunction)
}

target = GPUTarget("cuda", int(sys.argv[1]), 32)
for kernel, types, changes in CASES:
    constants = {name: SIZES[name] for name in kernel.arg_names if name.isupper()} | changes
    signature = {
        name: "constexpr" if name in constants else (TYPES | types).get(name, "*fp16") for name in kernel.arg_names
    }
    print(*triton.compile(ASTSource(kernel, signature, constants), target).asm.keys() & {"cubin"})

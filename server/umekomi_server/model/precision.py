"""The number formats that a model can run in, and how near to float32 each must stay."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Precision(enum.Enum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    INT16 = "int16"
    INT8 = "int8"


class Cosines(NamedTuple):
    """The lowest cosine between some vectors and the same vectors in float32."""

    sentence: float
    token: float

    def reach(self, required: Cosines) -> bool:
        return self.sentence >= required.sentence and self.token >= required.token


# A fast path that falls short of these on the sample texts at start-up is not used.
REQUIRED_COSINES = {
    Precision.FLOAT32: Cosines(0.999999, 0.99999),
    Precision.FLOAT16: Cosines(0.9999, 0.999),
    Precision.BFLOAT16: Cosines(0.999, 0.998),
    Precision.INT16: Cosines(0.9999, 0.999),
    Precision.INT8: Cosines(0.995, 0.9),
}

"""Labels as people write them in a file."""

from __future__ import annotations

import math
import re
import unicodedata

from umekomi.files.tables import Column


def label_column(name: str | None) -> Column:
    return Column("--label-column", name, ("label", "class", "category", "ラベル", "分類", "カテゴリ"))


def comparable(label: str) -> str:
    """The label without case, width, invisible characters, or the .0 that pandas adds to whole numbers."""
    visible = "".join(character for character in label if unicodedata.category(character) != "Cf")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(unicodedata.normalize("NFKC", visible).casefold().split()))


def as_score(label: str) -> float | None:
    """None if it isn't a finite number."""
    try:
        return score if math.isfinite(score := float(comparable(label))) else None
    except ValueError:
        return None

"""The special and added tokens that a model's tokenizer files name."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from tokenizers import processors

from umekomi_server.spec.files import Source
from umekomi_shared.errors import SetupError

ROLES = ("cls", "sep", "unk", "pad", "mask")


def special(source: Source, role: str) -> str:
    return _content(_named(source).get(f"{role}_token") or f"[{role.upper()}]")


def special_id(source: Source, role: str, id_of: Callable[[str], int | None]) -> int:
    if (id := id_of(name := special(source, role))) is None:
        raise SetupError(
            f"the vocabulary of {source.name} has no {name}; name its {role}_token in tokenizer_config.json"
        )
    return id


def bert_framing(source: Source, id_of: Callable[[str], int | None]) -> Any:
    last, first = ((special(source, role), special_id(source, role, id_of)) for role in ("sep", "cls"))
    return processors.BertProcessing(last, first)


def added_tokens(source: Source) -> tuple[dict[str, int], set[str]]:
    """The id of each, and which are special."""
    named = _named(source)
    listed = named.get("added_tokens_decoder") or {}
    ids = source.json(source.encoder_folder + "added_tokens.json")
    ids |= {token["content"]: int(id) for id, token in listed.items()}
    specials = [token for token in listed.values() if token.get("special")]
    specials += [token for key, token in named.items() if key.endswith("_token") and isinstance(token, (str, dict))]
    return ids, set(map(_content, [*specials, *(named.get("additional_special_tokens") or ())]))


def refuse_added(source: Source, strangers: Collection[str]) -> None:
    """BertJapaneseTokenizer finds these before it cuts words, which changes the words around them."""
    if strangers:
        raise SetupError(
            f"{source.name} adds tokens to its vocabulary, such as {min(strangers)}, which umekomi can't do for this "
            "kind of tokenizer; serve the model that it was made from"
        )


def damaged(source: Source, error: Exception) -> SetupError:
    cause = f"{type(error).__name__}: {error}"[:200]
    return SetupError(f"the tokenizer files of {source.name} can't be read ({cause}); copy or download them again")


def _named(source: Source) -> dict[str, Any]:
    return source.json(source.encoder_folder + "special_tokens_map.json") | source.tokenizer_config


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token

"""Splits the key of a LoRA tensor into the path of a layer and the tensor's role in that layer's update."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_ADAPTER = r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?"  # peft's adapter name, which a raw state dict keeps
_LYCORIS = r"hada_(?:w[12]_[ab]|t[12])|lokr_(?:w[12](?:_[ab])?|t2)"
_ROLE_ALIASES = {
    "A": "down",
    "B": "up",
    "embedding_A": "embedding_down",
    "embedding_B": "embedding_up",
    "w_norm": "diff",
    "b_norm": "diff_b",
    "B.bias": "up_bias",
    "scale": "weight",
}
# The first match wins. Each suffix captures the role, under its own name or one of _ROLE_ALIASES.
_SUFFIXES = [
    rf"\.lora_(?P<role>[AB]|embedding_[AB]|magnitude_vector){_ADAPTER}(?:\.weight)?",  # peft
    rf"\.lora_(?P<role>B){_ADAPTER}(?P<bias>\.bias)",
    r"\.lora_(?P<role>down|mid|up)\.weight",  # kohya
    r"[._]lora(?:(?:_linear)?_layer)?(?P<stream>[12])?\.(?P<role>down|up)\.weight",  # old diffusers, XLabs
    rf"\.(?P<role>{_LYCORIS}){_ADAPTER}",
    r"\.(?P<role>alpha|dora_scale|diff|diff_b|w_norm|b_norm)",
    rf"(?:\.base_layer|\.modules_to_save{_ADAPTER})?\.(?P<role>weight|bias|scale)",  # whole parameters
]
_PATTERNS = [re.compile(rf"(?P<path>.+?){suffix}") for suffix in _SUFFIXES]
_MARKER = re.compile(
    r"[._](lora(_[AB]|_down|_up|_embedding_[AB]|_linear_layer|_layer|[12])?|(hada|lokr)_w1\w*|diff)\b"
)


class ParsedKey(NamedTuple):
    path: str
    role: str
    adapter_name: str | None


def parse_key(key: str) -> ParsedKey:
    """Raises a ValueError if `key` belongs to no supported kind of update."""
    for pattern in _PATTERNS:
        if match := pattern.fullmatch(key):
            fields = match.groupdict()
            role = fields["role"] + (fields.get("bias") or "")
            path = fields["path"].replace(".processor.", ".") + (fields.get("stream") or "")
            return ParsedKey(path, _ROLE_ALIASES.get(role, role), fields.get("adapter"))
    raise ValueError(
        f"{key} is not a tensor of a LoRA, DoRA, LoHa or LoKr. Remove it from the file, or merge the file "
        "with the tool that wrote it"
    )


def has_lora_keys(keys: Iterable[str]) -> bool:
    return any(map(_MARKER.search, keys))

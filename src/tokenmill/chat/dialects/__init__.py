"""The ways in which models write tool calls. A new one is a module, and an entry below."""

from tokenmill.chat.dialects.base import Call, Dialect
from tokenmill.chat.dialects.gemma import Gemma
from tokenmill.chat.dialects.granite import Granite
from tokenmill.chat.dialects.harmony import Harmony
from tokenmill.chat.dialects.hermes import Generic, Hermes
from tokenmill.chat.dialects.llama import Llama
from tokenmill.chat.dialects.mistral import Mistral, MistralList, MistralWithIds
from tokenmill.chat.dialects.qwen_xml import QwenXml

__all__ = ["DIALECTS", "GENERIC", "Call", "Dialect", "find_dialect"]

GENERIC = Generic()
DIALECTS = (
    Harmony(),
    Gemma(),
    QwenXml(),
    MistralWithIds(),
    Mistral(),
    MistralList(),
    Granite(),
    Hermes(),
    Llama(),
)


def find_dialect(source: str) -> Dialect:
    """The first whose signs are all in the template."""
    return next((d for d in DIALECTS if all(sign in source for sign in d.signs)), GENERIC)

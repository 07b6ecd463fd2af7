"""The formats in which models write tool calls. To add one, write a module and list it below."""

from tokenmill.chat.dialects.atem import AtemDialect
from tokenmill.chat.dialects.base import Call, Dialect
from tokenmill.chat.dialects.deepseek import DeepseekDialect, DeepseekFencedDialect
from tokenmill.chat.dialects.gemma import GemmaDialect
from tokenmill.chat.dialects.glm import GlmDialect
from tokenmill.chat.dialects.granite import GraniteDialect
from tokenmill.chat.dialects.harmony import HarmonyDialect
from tokenmill.chat.dialects.hermes import GenericDialect, HermesDialect
from tokenmill.chat.dialects.inkling import InklingDialect
from tokenmill.chat.dialects.lfm import LfmDialect
from tokenmill.chat.dialects.llama import LlamaDialect
from tokenmill.chat.dialects.mistral import (
    MistralDialect,
    MistralListDialect,
    MistralWithIdsDialect,
)
from tokenmill.chat.dialects.nemotron import NemotronDialect
from tokenmill.chat.dialects.qwen_xml import QwenXmlDialect

__all__ = ["DIALECTS", "GENERIC", "Call", "Dialect", "find_dialect"]

GENERIC = GenericDialect()
DIALECTS = (
    AtemDialect(),
    InklingDialect(),
    HarmonyDialect(),
    GemmaDialect(),
    QwenXmlDialect(),
    GlmDialect(),
    DeepseekFencedDialect(),
    DeepseekDialect(),
    MistralWithIdsDialect(),
    MistralDialect(),
    MistralListDialect(),
    GraniteDialect(),
    NemotronDialect(),
    LfmDialect(),
    HermesDialect(),
    LlamaDialect(),
)


def find_dialect(source: str) -> Dialect:
    """The first dialect whose `template_strings` all occur in the chat template's source."""
    return next(
        (d for d in DIALECTS if all(string in source for string in d.template_strings)), GENERIC
    )

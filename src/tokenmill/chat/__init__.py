"""From a conversation to the prompt that the model was trained to answer."""

from tokenmill.chat.template import ChatTemplate

__all__ = ["ChatTemplate"]

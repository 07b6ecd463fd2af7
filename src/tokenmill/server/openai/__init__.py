"""OpenAI's dialect: chat completions, text completions, transcriptions and the list of models."""

from functools import partial

from starlette.routing import Route

from tokenmill.server.bodies import post
from tokenmill.server.openai.audio import transcribe
from tokenmill.server.openai.chat import ChatBody, ChatReply
from tokenmill.server.openai.models import list_models, show_model
from tokenmill.server.openai.text import TextBody, TextReply

ROUTES = [
    post("/v1/chat/completions", ChatBody, ChatReply),
    post("/chat/completions", ChatBody, ChatReply),
    post("/v1/completions", TextBody, TextReply),
    Route("/v1/audio/transcriptions", partial(transcribe, "transcribe"), methods=["POST"]),
    Route("/audio/transcriptions", partial(transcribe, "transcribe"), methods=["POST"]),
    Route("/v1/audio/translations", partial(transcribe, "translate"), methods=["POST"]),
    Route("/v1/models", list_models),
    Route("/models", list_models),
    Route("/v1/models/{name:path}", show_model),
]

"""OpenAI's dialect: chat completions, text completions and the list of models."""

from starlette.routing import Route

from tokenmill.server.bodies import post
from tokenmill.server.openai.chat import ChatBody, ChatReply
from tokenmill.server.openai.models import list_models, show_model
from tokenmill.server.openai.text import TextBody, TextReply

ROUTES = [
    post("/v1/chat/completions", ChatBody, ChatReply),
    post("/chat/completions", ChatBody, ChatReply),
    post("/v1/completions", TextBody, TextReply),
    Route("/v1/models", list_models),
    Route("/models", list_models),
    Route("/v1/models/{name:path}", show_model),
]

"""HTTP. Each API dialect is one package that translates to and from the library."""

from tokenmill.server.app import create_app
from tokenmill.server.listener import Server, bind, serve

__all__ = ["Server", "bind", "create_app", "serve"]

"""The settings of the server as a whole. A model's own settings are options of `load`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    allow_request_templates: bool = False
    allow_pull: bool = False
    allow_delete: bool = False
    allow_origins: Sequence[str] = ()
    """Web pages that may call the server, such as https://chat.example.com, or * for all."""
    api_prefix: str = ""
    max_requests: int = 1024
    """The most requests that are running or queued. Further ones get a 503."""
    response_store: int = 64
    """The MiB of recent responses that each key may keep, for `previous_response_id`."""
    drain_seconds: float = 25.0
    """How long SIGTERM lets open requests run on."""
    certificate: Path | None = None
    """A PEM file, for HTTPS."""
    private_key: Path | None = None

    # These come from llama-server's flags.
    offline: bool = False
    hf_token: str | None = field(default=None, repr=False)
    """With `offline`, it applies to /api/pull."""
    page: bool = True
    slots: bool = True
    props: bool = False
    """Whether /props takes a POST."""
    slot_save_path: Path | None = None
    prefill_assistant: bool = True
    """Whether a last message by the assistant is continued."""
    spm_infill: bool = False
    batch_size: int = 2048
    """llama-server's -b. Here it only sizes the window that /infill cuts around the cursor."""
    embd_normalize: int = 2

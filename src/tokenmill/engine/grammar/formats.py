"""The string formats of JSON Schema, as keywords that llguidance enforces."""

_KNOWN = [
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
]
_POINTER = r"(/([^~/]|~[01])*)*"
_PATH = r"([A-Za-z0-9._~/-]|%[0-9A-F]{2})*"
_REFERENCE = rf"^(https?://[A-Za-z0-9.-]+(/{_PATH})?|{_PATH})(\?[A-Za-z0-9._=&-]*)?(#{_PATH})?$"

# Some allow only a part of their format, which keeps the output valid.
FORMATS: dict[str, dict[str, str]] = {
    **{name: {"format": name} for name in _KNOWN},
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "iri": {"format": "uri"},
    "uri-reference": {"pattern": _REFERENCE},
    "iri-reference": {"pattern": _REFERENCE},
    "json-pointer": {"pattern": f"^{_POINTER}$"},
    "relative-json-pointer": {"pattern": f"^(0|[1-9][0-9]*)(#|{_POINTER})$"},
    # pydantic's own, which it checks when it reads the answer
    **{
        f"uuid{version}": {
            "pattern": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}"
            "-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
        }
        for version in range(1, 9)
    },
}
UNENFORCEABLE_FORMATS = ("regex", "uri-template")
"""The rest of the standard's. By the standard, a format that it does not name is an annotation."""

"""A program that reads a PDF on its standard input, and writes its text or a refusal as JSON.

A PDF of a few kilobytes can take any amount of time and memory to read, and pypdf would hold the
GIL all the while. So it gets a process of its own, which imports nothing of tokenmill.
"""

import io
import json
import logging
import os
import sys
import threading
import time
from contextlib import suppress

import pypdf

TOO_LARGE = "the PDF is too large or too complex to read: send fewer pages"
_answering = threading.Lock()  # Only one thread may write the result.


class Refusal(Exception):
    pass


def extract(data: bytes, max_characters: int) -> str:
    reader = pypdf.PdfReader(io.BytesIO(data))
    # Many PDFs are encrypted only to restrict printing, and open with an empty password.
    if reader.is_encrypted and not reader.decrypt(""):
        raise Refusal("the PDF is encrypted: save a copy without its password")
    pages, length = [], 0
    for page in reader.pages:
        pages.append(page.extract_text().strip())
        if (length := length + len(pages[-1])) > max_characters:
            raise MemoryError
    # What was typed into a form is not part of any page's text.
    fields = [
        f"{name}: {str(field.value).removeprefix('/')}"
        for name, field in (reader.get_fields() or {}).items()
        if isinstance(field.value, str | list) and field.value
    ]
    if not length and not fields:
        raise Refusal(
            "the PDF has no text, so it is probably scanned: "
            "run OCR on it, or send its pages as images"
        )
    shown = [text or f"[Page {number} has no text.]" for number, text in enumerate(pages, 1)]
    return "\n\n".join([*shown, "\n".join(fields)]).strip()


def watch(max_memory: int, max_seconds: int) -> None:
    """Ends this process once it passes a limit, since Windows and macOS do not do that for us."""
    import psutil

    while psutil.Process().memory_info().rss < max_memory and time.process_time() < max_seconds:
        time.sleep(0.02)
    if _answering.acquire(blocking=False):
        print(json.dumps({"error": TOO_LARGE}), flush=True)
        os._exit(0)


def main(max_characters: int, max_memory: int, max_seconds: int) -> None:
    logging.disable()
    if sys.platform != "linux":
        threading.Thread(target=watch, args=(max_memory, max_seconds), daemon=True).start()
    else:
        import resource

        # The limit on CPU time ends this process even if its parent was killed.
        for limit, most in (resource.RLIMIT_DATA, max_memory), (resource.RLIMIT_CPU, max_seconds):
            with suppress(ValueError, OSError):  # a lower limit is in force already
                resource.setrlimit(limit, (most, most))
    pypdf.overwrite_configuration(
        jbig2dec_binary=None,  # a program that pypdf would start
        # By default, pypdf leaves out the text beyond this limit without an error.
        xform_maximum_invocations_per_extraction=sys.maxsize,
    )
    try:
        result = {"text": extract(sys.stdin.buffer.read(), max_characters)}
    except Refusal as refusal:
        result = {"error": str(refusal)}
    except (MemoryError, pypdf.errors.LimitReachedError):
        result = {"error": TOO_LARGE}
    except Exception as error:  # pypdf raises errors of many kinds
        result = {"error": f"the PDF is damaged: {error!s:.100}"}
    _answering.acquire()
    # A font may map a glyph to a lone surrogate, which UTF-8 cannot encode.
    sys.stdout.buffer.write(json.dumps(result, ensure_ascii=False).encode(errors="replace"))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

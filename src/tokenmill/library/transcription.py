"""Speech to text with Whisper: one request for each window of 30 seconds, one after another."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, Unpack

from tokenmill.backends.tensor import Floats
from tokenmill.chat.confidence import Gauge
from tokenmill.chat.dictation import TASKS, Dictation
from tokenmill.engine import Request, Sampling, Source
from tokenmill.errors import RequestError
from tokenmill.library.pending import Pending
from tokenmill.library.relay import Relay, Script
from tokenmill.media import Medium
from tokenmill.media.mel import HOP, log_mel
from tokenmill.media.sounds import RATE, Samples
from tokenmill.media.transcript import Segment, Transcript
from tokenmill.models.whisper import FRAMES_PER_ROW, SpeechEncoder, speech_input

if TYPE_CHECKING:
    from tokenmill.library.model import Model

_ROWS_PER_SECOND = RATE // HOP // FRAMES_PER_ROW


class TranscribeOptions(TypedDict, total=False):
    language: str | None
    """A code or an English name. The default, "auto", detects it from the first 30 seconds."""
    task: str | None
    """ "transcribe", or "translate" into English."""
    prompt: str | None
    """Text that comes before the audio, and shows its spelling and style."""
    timestamps: bool | None
    """Find phrases and their times. By default, only in audio of more than 30 seconds."""
    confidence: bool | None
    """Tell how sure the model was of each segment's window."""
    temperature: float | None
    seed: int | None


class _Wishes(NamedTuple):
    language: str | None
    task: str
    earlier: list[int]
    timestamps: bool | None
    confidence: bool
    sampling: Sampling


def start(
    model: "Model", audio: Medium, **options: Unpack[TranscribeOptions]
) -> Pending[Transcript]:
    """The audio is decoded, and the work started or refused, at this call."""
    if not isinstance(encoder := model.networks.encoder, SpeechEncoder):
        raise RequestError(f"{model.name} cannot transcribe: that takes a Whisper model")
    dictation = Dictation(model.checkpoint, model.networks.vocab_size)
    wishes = _read_options(dictation, options, model.ctx_size)
    samples = model.senses.reader().sound(audio).decode()
    script = _script(dictation, encoder, samples, wishes, model.checkpoint.tokenizer.decode)
    return Pending(model, partial(Relay, model.engine.submit, script), lambda results: results[0])


def _read_options(dictation: Dictation, options: TranscribeOptions, context: int) -> _Wishes:
    if unknown := options.keys() - TranscribeOptions.__optional_keys__:
        known = ", ".join(TranscribeOptions.__annotations__)
        raise RequestError(f"unknown option {min(unknown)!r}: the options are {known}")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    tasks = TASKS if dictation.languages else TASKS[:1]
    if (task := given.get("task", tasks[0])) not in tasks:
        raise RequestError(f"task must be {' or '.join(tasks)}, not {task!r:.40}")
    if not isinstance(prompt := given.get("prompt", ""), str):
        raise RequestError(f"prompt must be text, not {prompt!r:.40}")
    for name in "timestamps", "confidence":
        if not isinstance(given.get(name, False), bool):
            raise RequestError(f"{name} must be true or false, not {given[name]!r:.40}")
    timestamps, confidence = given.get("timestamps"), given.get("confidence", False)
    sampling = Sampling(given.get("temperature", 0.0), 0, 1.0, 0.0, seed=given.get("seed"))
    named = given.get("language")
    language = dictation.language(None if named == "auto" else named)
    return _Wishes(
        language, task, dictation.earlier(prompt, context), timestamps, confidence, sampling
    )


def _script(
    dictation: Dictation,
    encoder: SpeechEncoder,
    samples: Samples,
    wishes: _Wishes,
    decode: Callable[[list[int]], str],
) -> Script:
    window, duration, frames = encoder.context, len(samples) / RATE, max(len(samples) // HOP, 1)
    timed = frames > window if wishes.timestamps is None else wishes.timestamps
    mel = log_mel(samples, encoder.bins, window)
    del samples

    def time(row: int) -> float:
        return min(row / _ROWS_PER_SECOND, duration)

    language, source = wishes.language, _source(mel[:window], encoder)
    if language is None:
        greedy = replace(wishes.sampling, temperature=0.0)
        adjust = dictation.only_languages
        [token] = yield Request([dictation.start], greedy, 1, adjust=adjust, source=source)
        language = dictation.languages[token]
    opening = dictation.opening(language, wishes.task, timed)
    prompt = [*wishes.earlier, *opening]
    rule = dictation.timed if timed else dictation.plain

    segments: list[Segment] = []
    at = read = written = 0
    while (first := at * FRAMES_PER_ROW) < frames:
        source = _source(mel[first : first + window], encoder) if at else source
        if wishes.confidence:
            gauge, start = Gauge(dictation, rule, opening[1:]), [*wishes.earlier, opening[0]]
            answer = yield Request(start, wishes.sampling, adjust=gauge.adjust, source=source)
            answer = answer[len(opening) - 1 :]
            sure = gauge.reading(answer, decode(dictation.words(answer)))
        else:
            answer = yield Request(prompt, wishes.sampling, adjust=rule, source=source)
            sure = None
        rows = -(-min(frames - first, window) // FRAMES_PER_ROW)
        phrases, heard = dictation.phrases(answer, rows)
        segments += [
            Segment(time(at + start), time(at + end), decode(tokens), tokens, first, sure)
            for start, end, tokens in phrases
            if tokens
        ]
        at, read, written = at + heard, read + source.length, written + len(answer)
    text = decode([token for segment in segments for token in segment.tokens]).strip()
    return Transcript(text, language, duration, segments, read, written)


def _source(mel: Floats, encoder: SpeechEncoder) -> Source:
    key = hashlib.sha256(mel.data).digest()
    return Source(encoder.output_rows, key, partial(speech_input, mel, encoder.context))

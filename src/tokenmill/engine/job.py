"""One request inside the engine: its choices, and what they tell its sink together."""

from collections.abc import Callable

from tokenmill.engine.answer import Answer
from tokenmill.engine.budget import Budget
from tokenmill.engine.grammar import Matcher
from tokenmill.engine.guide import Guide
from tokenmill.engine.logprobs import Scorer
from tokenmill.engine.request import Delta, Request, Usage
from tokenmill.engine.sampling import Sampler
from tokenmill.engine.sequence import Sequence
from tokenmill.errors import TokenmillError
from tokenmill.text import StopMatcher, Stops, TextStream, Tokenizer

Sink = Callable[[Delta | TokenmillError], None]


class Job:
    """The first choice reads the prompt. The others follow it from the prompt's last row on."""

    def __init__(self, request: Request, answers: list[Answer], sink: Sink) -> None:
        self.answers, self.sink, self._request = answers, sink, request
        self.followers = answers[1:]
        """The choices that still wait for the prompt."""
        self.unfinished = len(answers)
        self._heard: set[int] = set()
        ranked = len(answers) > request.n
        self._whole = [Delta(a.index, [], "", logprobs=[]) for a in answers] if ranked else None
        self._direct = not ranked and request.prompt_logprobs is None

    def report(self, delta: Delta) -> list[Delta]:
        """What the sink should hear, now that a choice has made this delta."""
        if self._direct and not delta.finish_reason:  # most steps
            return [delta]
        self.unfinished -= delta.finish_reason is not None
        deltas = [delta] if self._whole is None else self._gather(self._whole, delta)
        for news in deltas:
            if self._request.prompt_logprobs is not None and news.index not in self._heard:
                self._heard.add(news.index)
                read = self.answers[0].prompt_logprobs  # A cancellation may have cut it short.
                news.prompt_logprobs = read if len(read) == len(self._request.prompt) else None
        if not self.unfinished:
            deltas[-1].usage = self._usage()
        return deltas

    def _gather(self, choices: list[Delta], delta: Delta) -> list[Delta]:
        """Nothing until all have ended, and then the best of them, each in one delta."""
        whole = choices[delta.index]
        whole.token_ids += delta.token_ids
        whole.text += delta.text
        if whole.logprobs is not None:
            whole.logprobs += delta.logprobs or []
        whole.finish_reason, whole.stop = delta.finish_reason, delta.stop
        whole.end_logprob = delta.end_logprob
        if self.unfinished:
            return []
        ranked = sorted(self.answers, key=lambda a: -a.total_logprob / max(_written(a), 1))
        kept = [choices[answer.index] for answer in ranked[: self._request.n]]
        for index, choice in enumerate(kept):
            choice.index = index
            if self._request.logprobs is None:
                choice.logprobs = choice.end_logprob = None
        return kept

    def _usage(self) -> Usage:
        sequences = [answer.sequence for answer in self.answers]
        return Usage(
            sequences[0].prompt_length,
            sum(map(_written, self.answers)),
            sequences[0].cached,
            sum(sequence.drafted for sequence in sequences),
            sum(sequence.accepted for sequence in sequences),
        )


def make_answer(
    index: int,
    request: Request,
    matcher: Matcher | None,
    stops: StopMatcher | None,
    tokenizer: Tokenizer,
    vocab_size: int,
    context: int,
    end_tokens: frozenset[int],
) -> Answer:
    """One choice, with only the parts that its request calls for."""
    tokens, masked = list(request.prompt), matcher is not None
    sampler = Sampler(request.sampling, vocab_size, tokenizer, tokens, index, masked=masked)
    most = context if request.max_tokens is None else request.max_tokens
    sequence = Sequence(tokens, sampler, min(len(tokens) + most, context))
    own: Stops | None = stops.copy() if stops else None
    if stops and request.confine_stops:
        own = request.confine_stops(stops.copy())
    text = TextStream(
        tokenizer, own or (), starts_text=request.starts_text, preserved=request.preserved_tokens
    )
    guide = scorer = None
    budget = Budget(request.reasoning_budget, tokenizer) if request.reasoning_budget else None
    if matcher or budget or sampler.mirostat:
        guide = Guide(sequence, matcher, budget, end_tokens)
    asked = [count for count in (request.logprobs, request.prompt_logprobs) if count is not None]
    if asked or (request.best_of or 0) > request.n:
        scorer = Scorer(tokenizer, sampler.want, max(asked, default=0))
    ends = frozenset() if request.ignore_eos else end_tokens
    return Answer(index, request, sequence, text, ends, guide, scorer)


def _written(answer: Answer) -> int:
    return answer.told - answer.sequence.prompt_length

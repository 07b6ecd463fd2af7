"""/metrics, for Prometheus: llama.cpp's series under its names, and some of our own."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from starlette.requests import Request
from starlette.responses import Response

from tokenmill.library import Model, Stats
from tokenmill.server.handling.context import catalog_of, require_operator
from tokenmill.server.traffic import Traffic

if TYPE_CHECKING:
    from prometheus_client import Metric

# A series' name, the field of `Stats` that it shows, and its help.
_COUNTERS = (
    ("llamacpp:prompt_tokens", "prompt_tokens", "Prompt tokens that were computed."),
    ("llamacpp:prompt_tokens_cached", "cached_tokens", "Prompt tokens found in the cache."),
    ("llamacpp:prompt_seconds", "prompt_seconds", "Time that requests spent on their prompts."),
    ("llamacpp:tokens_predicted", "generated_tokens", "Tokens of answers that have ended."),
    ("llamacpp:tokens_predicted_seconds", "generation_seconds", "Time that those answers took."),
    ("llamacpp:n_decode", "steps", "Steps of the model."),
    ("llamacpp:spec_decode_num_draft_tokens", "drafted_tokens", "Tokens that were drafted."),
    ("llamacpp:spec_decode_num_accepted_tokens", "accepted_tokens", "Drafts that were right."),
    ("tokenmill:preemptions", "preemptions", "Times that a sequence had to give up its cache."),
)
_GAUGES = (
    ("llamacpp:n_tokens_max", "longest_sequence", "The longest sequence so far."),
    ("llamacpp:requests_processing", "running", "Sequences in the batch."),
    ("llamacpp:requests_deferred", "waiting", "Sequences that wait for room."),
    ("tokenmill:cache_pages_in_use", "pages_in_use", "Cache pages that requests hold."),
)
_HISTOGRAMS = (
    ("tokenmill:first_token_seconds", "first_token", "Time to a request's first token."),
    ("tokenmill:token_gap_seconds", "token_gap", "Time from one token of an answer to the next."),
    ("tokenmill:cache_hit_ratio", "cached_share", "The share of a prompt found in the cache."),
)
# A series' name, and the counts of tokens and seconds whose growth since the last scrape gives its
# speed, as in llama.cpp.
_SPEEDS = (
    ("llamacpp:prompt_tokens_seconds", "prompt_tokens", "prompt_seconds"),
    ("llamacpp:predicted_tokens_seconds", "generated_tokens", "generation_seconds"),
)
# A series' name, its label beside the model and the key, and its help.
_TRAFFIC = (
    ("tokenmill:requests", "status", "Requests that have ended, except probes that succeeded."),
    ("tokenmill:tokens", "kind", "Tokens of prompts, of those the cached, and of output."),
)

_scraped: WeakKeyDictionary[Model, Stats] = WeakKeyDictionary()


async def show(request: Request) -> Response:
    from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest  # slow to import

    # Comparing two scrapes would reveal the length of another key's prompt, and its cache hits.
    require_operator(request, "read the metrics")
    catalog, name = catalog_of(request), request.query_params.get("model")
    entries = [catalog.entry(name)] if name else [*catalog]
    # A scrape loads nothing, or it would keep swapping the models that it watches.
    models = [model for entry in entries if (model := entry.model)]
    scrape = _Scrape(models, labelled=catalog.has_several and not name)
    requests = _RequestScrape(catalog.traffic, entries[0].name if name else None)
    text = generate_latest(scrape) + generate_latest(requests)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _RequestScrape:
    """The server's own counts, of one model or of all. They outlast a model's unloading."""

    def __init__(self, traffic: Traffic, model: str | None) -> None:
        self._totals, self._model = traffic.totals(), model

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client import core

        for (name, label, help), counts in zip(_TRAFFIC, self._totals, strict=True):
            family = core.CounterMetricFamily(name, help, labels=["model", "key", label])
            for labels, count in sorted(counts.items()):
                if self._model in (None, labels[0]):
                    family.add_metric(labels, count)
            yield family


class _Scrape:
    def __init__(self, models: Sequence[Model], *, labelled: bool) -> None:
        self._labels = ["model"] if labelled else []
        self._rows: list[tuple[list[str], Stats, Stats]] = []
        for model in models:
            before, _scraped[model] = _scraped.get(model) or Stats(), model.stats()
            self._rows.append(([model.name] if labelled else [], _scraped[model], before))

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client import core

        for kind, table in (core.CounterMetricFamily, _COUNTERS), (core.GaugeMetricFamily, _GAUGES):
            for name, field, help in table:
                family = kind(name, help, labels=self._labels)
                for labels, now, _ in self._rows:
                    family.add_metric(labels, getattr(now, field))
                yield family
        for name, tokens, seconds in _SPEEDS:
            family = core.GaugeMetricFamily(name, "Since the last scrape.", labels=self._labels)
            for labels, now, before in self._rows:
                count, time = (getattr(now, f) - getattr(before, f) for f in (tokens, seconds))
                family.add_metric(labels, count / time if time > 0 else 0)
            yield family
        name, help = "llamacpp:n_busy_slots_per_decode", "Sequences in an average step."
        family = core.GaugeMetricFamily(name, help, labels=self._labels)
        for labels, now, _ in self._rows:
            family.add_metric(labels, now.entries / max(1, now.steps))
        yield family
        for name, field, help in _HISTOGRAMS:
            histograms = core.HistogramMetricFamily(name, help, labels=self._labels)
            for labels, now, _ in self._rows:
                found = getattr(now, field)
                buckets = zip(
                    [*map(str, found.bounds), "+Inf"], accumulate(found.counts), strict=True
                )
                histograms.add_metric(labels, [*buckets], found.sum)
            yield histograms

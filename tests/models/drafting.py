"""Has a model draft with its head in every step, and checks each draft against transformers."""

import numpy as np

import tokenmill
from tests.models.running import TOKENS, assert_close
from tokenmill.engine.scheduling.draft_cost import DraftCost

# Among three tokens even a random head is often right, so drafts are accepted in every length.
FEW_TOKENS = {"logit_bias": dict.fromkeys((40, 50, 60), 100), "ignore_eos": True}
FEW_TOKENS |= {"temperature": 5, "top_p": 1, "min_p": 0, "seed": 0}


def always_draft(monkeypatch):
    monkeypatch.setattr(DraftCost, "seconds", lambda *_: 100.0)
    monkeypatch.setattr("tokenmill.engine.scheduling.drafter.MAX_DRAFT", 3)
    monkeypatch.setattr("tokenmill.engine.scheduling.speculation.PromptLookup.guess", lambda *_: [])


def warnings(caplog):
    """Ours, without those of transformers."""
    return [record.message for record in caplog.records if record.name.startswith("tokenmill")]


def watch(model):
    """A list that gets (the known tokens, the draft so far, the logits) of each of its passes."""
    drafter, passes, pending = model.engines[0]._scheduler._speculator._drafter, [], []
    entry_of, draft_with = drafter._entry, drafter._head.draft

    def entry(sequence, draft):
        pending.append((sequence.tokens.copy(), draft.copy()))
        return entry_of(sequence, draft)

    def draft(*arguments, **options):
        scores, hidden = draft_with(*arguments, **options)
        passes.extend((*pending.pop(0), row.logits()) for row in scores)
        assert all(row.ids[0] == row.logits().argmax() for row in scores)
        return scores, hidden

    drafter._entry, drafter._head.draft = entry, draft
    return passes


def assert_drafts_match(path, reference, monkeypatch, **options):
    """The prompt takes several steps, and the answer crosses pages and the edges of windows."""
    always_draft(monkeypatch)
    with tokenmill.load(path, **{"weights": "f32", "threads": 1} | options) as model:
        passes = watch(model)
        usage = model.generate(TOKENS[:60], max_tokens=24, **FEW_TOKENS).usage
    assert 0 < usage.accepted_tokens < usage.drafted_tokens
    assert {len(draft) for _, draft, _ in passes} == {0, 1, 2}
    for tokens, draft, logits in passes[::2]:
        scored = np.isfinite(logits)
        assert_close(logits[scored], reference.logits(tokens, draft)[scored])
    return passes

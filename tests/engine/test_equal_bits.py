"""A token's logits depend on its prefix alone, through the real engine and real kernels."""

import random
from collections import Counter

import pytest

from tests import tiny
from tests.engine.fakes import Rig, Storage, ask, cpu_cost, wanted, words
from tokenmill import devices, models
from tokenmill.checkpoints import open_checkpoint
from tokenmill.engine import Sampling
from tokenmill.engine.scheduling.step_time import load_of
from tokenmill.runtime.batch import PAGE_TOKENS

CONTEXT = 384
SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(temperature=0.3, seed=1),
    Sampling(temperature=1.5, top_k=0, top_p=1, min_p=0, seed=2),
    Sampling(temperature=0.9, top_k=0, top_p=0.9, seed=3),
]


class Witness:
    """Lends a runner to an engine, perhaps only a part of it, and keeps the bits of every row.

    Its steps take made-up times, so that each run of the test makes the same choices.
    """

    def __init__(self, runner, clock, *, tight=False, max_rows=None, speed=1):
        self.runner, self.clock, self.speed = runner, clock, speed
        self.vocab_size, self.context = runner.vocab_size, runner.context
        self.window, self.max_rows = runner.window, max_rows or runner.max_rows
        self.pages = CONTEXT // PAGE_TOKENS if tight else runner.pages
        self.window_pages = min(runner.window_pages, 7) if tight else runner.window_pages
        self.states = min(runner.states, 4) if tight else runner.states
        self.head, self.min_chunk, self.storage = runner.head, runner.min_chunk, Storage(self)
        self.rows = []  # (prefix, bits)
        self.widest = 0

    def run(self, batch):
        outputs = self.runner.run(batch)
        self.clock.now += cpu_cost(*load_of(batch.entries)) / self.speed
        self.widest = max(self.widest, len(batch.entries))
        held = self.storage.run(batch)
        for entry, tokens, rows in zip(batch.entries, held, outputs, strict=True):
            for prefix, scores in zip(wanted(entry, tokens), rows, strict=True):
                self.rows.append((tuple(prefix), scores.logits().tobytes()))
        return outputs

    def close(self):
        pass  # The next engine gets the runner, with its pages full of stale keys.


def answer(witness, waves, **options):
    engine = Rig(witness, **options)
    try:
        return [reply for wave in waves for reply in engine.together(wave)], engine.stats()
    finally:
        engine.close()


@pytest.mark.parametrize(
    ("weights", "kv_type"), [("q4", "q16"), ("q8", "q8"), ("f16", "f16"), ("f32", "f32")]
)
def test_logits_are_bit_equal_however_a_prompt_is_scheduled(tmp_path, clock, isa, weights, kv_type):
    check_schedules(open_checkpoint(tiny.write_folder(tmp_path)), clock, weights, kv_type)


def check_schedules(checkpoint, clock, weights, kv_type, head=False, device="cpu"):
    """With `head`, all runners but the one that gives the true logits have the draft head."""

    def start(threads):
        options = devices.RunnerOptions(weights, kv_type, CONTEXT, threads, device, 8 * CONTEXT)
        network = models.assemble(checkpoint, drafts=head and threads > 1).decoder
        return devices.start(network, options)

    rng = random.Random(f"{weights} {kv_type}")
    text = words(rng.randrange(1000), 300)
    # Prompts that part in mid-page, and that end before, at and after position 256, where
    # attention starts its second segment.
    prompts = [text[:1], text[:45], [*text[:37], 7, 8], text[:240], text[:256], text, text[::-1]]
    requests = [ask(p, 60 if len(p) < 50 else 30, SAMPLINGS[n % 4]) for n, p in enumerate(prompts)]
    requests.append(ask(text[100:120], 150))  # A random model repeats itself in the end.
    runners = [start(threads) for threads in (1, 2, 3)]
    assert bool(runners[1].head) == head

    truth, answers = {}, {}
    for request in requests:  # each alone and cold, on one thread, with no drafts
        witness = Witness(runners[0], clock, speed=100)
        [reply], _ = answer(witness, [[request]], speculate=False)
        truth.update(witness.rows)
        answers[request] = reply.tokens

    seen = Counter()
    for trial, max_rows in enumerate([None, 3, 33, rng.randint(4, 31), rng.randint(34, 200), None]):
        tight, drafts = trial % 2, ("lookup", "model", None)[trial % 3]
        runner, other = rng.sample(runners, 2) if trial else runners[:0:-1]
        witness = Witness(runner, clock, tight=tight, max_rows=max_rows, speed=rng.choice([1, 100]))
        draft = Witness(other, clock, speed=2000) if drafts == "model" else None
        waves = [rng.sample(requests, len(requests)), rng.sample(requests, 3)]
        replies, stats = answer(witness, waves, speculate=bool(drafts), draft=draft)

        assert [reply.tokens for reply in replies] == [answers[r] for wave in waves for r in wave]
        rows = [row for row in witness.rows if row[0] in truth]  # The rest follow wrong drafts.
        assert {prefix for prefix, _ in rows} == truth.keys()
        assert [len(prefix) for prefix, bits in rows if bits != truth[prefix]] == []
        seen["batched"] += witness.widest > 4
        seen["preempted"] += stats.preemptions
        for reply in replies:
            seen["cached in mid-page"] += reply.usage.cached_tokens % PAGE_TOKENS
            seen[drafts] += reply.usage.accepted_tokens
    for runner in runners:
        runner.close()
    for event in ("batched", "preempted", "cached in mid-page", "lookup", "model"):
        assert seen[event], event

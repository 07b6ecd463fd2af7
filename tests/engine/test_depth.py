"""A decoding step's work in Python does not grow with the depth. It is counted, and not timed."""

import random
import sys
import tracemalloc
from statistics import median

import numpy as np
import pytest

import tokenmill
from tests.devices.networks import Network, random_tensor, start
from tests.models import families
from tokenmill.devices.cpu.step import PagedRows, PageIds
from tokenmill.graph.graph import ALL, WANTED
from tokenmill.runtime.batch import PAGE_TOKENS, Batch, Entry, Want
from tokenmill.runtime.page_list import PageList, common_length
from tokenmill.runtime.step import Step, StepLimits

SHALLOW, DEEP = 200, 16_000
STEPS = 40


def work_of_steps(model, monkeypatch, depth, **options):
    """The median lines run, page ids read, and most bytes allocated, from one step to the next."""
    lines = reads = 0
    steps = []
    run = type(model.runner).run

    def count_line(frame, event, argument):
        nonlocal lines
        lines += 1
        return count_line

    def iterate(pages):
        nonlocal reads
        reads += len(pages)
        return list.__iter__(pages)

    def get(pages, key):
        nonlocal reads
        found = list.__getitem__(pages, key)
        reads += len(found) if isinstance(key, slice) else 1
        return found

    def counted_run(runner, batch):
        nonlocal lines, reads
        sys.settrace(None)
        if (entry := batch.entries[0]).start >= depth:
            assert type(entry.pages) is PageList  # or its reads would not be counted
            assert type(entry.window_pages) is PageList or not runner.window
            held, peak = tracemalloc.get_traced_memory()
            steps.append((lines, reads, peak - held))
            lines = reads = 0
            tracemalloc.start()
            tracemalloc.reset_peak()
            sys.settrace(count_line if len(steps) < STEPS - 1 else None)
        return run(runner, batch)

    prompt = random.Random(0).choices(range(3, 300), k=depth)
    with monkeypatch.context() as patch:
        patch.setattr(type(model.runner), "run", counted_run)
        patch.setattr(PageList, "__iter__", iterate)
        patch.setattr(PageList, "__getitem__", get)
        try:
            model.generate(prompt, max_tokens=STEPS, ignore_eos=True, seed=1, **options)
        finally:
            tracemalloc.stop()
    assert len(steps) > STEPS // 2
    return [median(each) for each in zip(*steps[1:], strict=True)]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"presence_penalty": 0.5, "dry_multiplier": 0.8}),
        ("mistral", {}),
    ],
)
def test_a_deep_step_does_no_more_than_a_shallow_one(tmp_path, monkeypatch, family, options):
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 2**14}
    with tokenmill.load(families.write_folder(tmp_path, family, **sizes), ctx_size=2**14) as model:
        shallow, deep = (work_of_steps(model, monkeypatch, n, **options) for n in (SHALLOW, DEEP))
    assert deep[0] < 1.2 * shallow[0]
    assert deep[1] == shallow[1]
    assert deep[2] < shallow[2] + DEEP  # A copy of the tokens would take eight times that.


EDITS = [
    lambda pages, id: pages.append(id),
    lambda pages, id: pages.__setitem__(0, id),
    lambda pages, id: pages.__setitem__(slice(None), [id] * len(pages)),
    lambda pages, id: pages.insert(0, id),
    lambda pages, id: (pages.pop(), pages.append(id)),
    lambda pages, id: (pages.__delitem__(0), pages.append(id)),
    lambda pages, id: (pages.remove(pages[0]), pages.append(id)),
    lambda pages, id: (pages.clear(), pages.extend([id] * 3)),
    lambda pages, id: (pages.__imul__(0), pages.extend([id] * 3)),
    lambda pages, id: (pages.append(id), pages.reverse()),
    lambda pages, id: (pages.append(id), pages.sort()),
]


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("bad", [-1, 64])
def test_a_list_that_has_passed_is_refused_once_it_has_a_bad_page(edit, bad):
    table = random_tensor(np.random.default_rng(0), "F32", 64, 32)
    runner, pages = start(Network(table, lambda ops, x: x)), PageList([0, 1, 2])
    runner.run(Batch([Entry([1], 0, pages)]))
    edit(pages, bad)
    for _ in range(2):
        with pytest.raises(ValueError, match="outside the cache"):
            runner.run(Batch([Entry([1], 0, pages)]))


def test_a_list_that_has_passed_is_checked_again_for_a_smaller_cache():
    pages = PageList([0, 9])
    assert pages.all_below(10) and not pages.all_below(9)


def test_the_common_length_follows_lists_that_change():
    rng, lists = random.Random(0), [PageList([0]) for _ in range(3)]
    for _ in range(2000):
        pages = rng.choice(lists)
        rng.choice([*EDITS[:1] * 20, *EDITS] if len(pages) < 9 else EDITS[7:9])(pages, 0)
        if rng.random() < 0.1:
            pages[rng.randrange(len(pages))] = 1
        one, other = rng.sample(lists, 2)
        equal = [a == b for a, b in zip(one, other, strict=False)]
        assert common_length(one, other) == [*equal, False].index(False)


def test_lists_that_have_only_grown_are_compared_from_where_they_last_differed(monkeypatch):
    one, other, read = PageList(range(500)), PageList(range(400)), set()
    assert common_length(one, other) == 400
    other.extend([400, 0])
    monkeypatch.setattr(PageList, "__getitem__", lambda p, i: read.add(i) or list.__getitem__(p, i))
    assert common_length(one, other) == 401
    assert read == {400, 401}


@pytest.mark.parametrize("rows", [ALL, WANTED])
def test_rows_that_are_only_moved_on_equal_rows_that_are_planned_anew(rows):
    rng, limits = random.Random(0), StepLimits(8, 4, 2**14)
    kept, starts, shares = PagedRows(limits, rows, True, False, 8), [250, 500, 1000], False
    for _ in range(1500):
        if rng.random() < 0.05:
            sizes = [rng.choice([1, 1, 1, 1, 2]) for _ in starts]
            wants = [Want(rng.randint(0, 1)) for _ in starts]
            shares = not shares and rng.random() < 0.3
            kept = PagedRows(limits, rows, True, False, 8) if shares else kept
        elif starts[0] == 250:
            sizes, wants = [1] * 3, [Want(1)] * 3
        starts = [start + 1 for start in starts]
        pages = [range(0 if shares else 100 * i, 999) for i in range(3)]
        step = Step(
            [Entry([0] * n, *rest) for n, *rest in zip(sizes, starts, pages, wants, strict=True)]
        )
        kept.write(step)
        (new := PagedRows(limits, rows, True, False, 8)).write(step)
        assert kept.header.tolist() == new.header.tolist()
        count, blocks = new.header[:2]
        assert kept.records[: 3 * count].tolist() == new.records[: 3 * count].tolist()
        assert kept.blocks[: 4 * blocks].tolist() == new.blocks[: 4 * blocks].tolist()


def test_the_page_table_follows_lists_that_change_and_trade_places():
    rng, table = random.Random(0), PageIds(StepLimits(4, 4, 40 * PAGE_TOKENS), "page")
    lists = [PageList([0]), PageList([1]), PageList([2]), [3]]
    for number in range(2000):
        pages = rng.choice(lists)
        rng.choice(EDITS if len(pages) < 30 else EDITS[7:9])(pages, number)
        chosen = rng.sample(lists, rng.randint(1, 4)) if rng.random() < 0.3 else lists
        counts = [rng.choice([len(own), rng.randint(1, len(own))]) for own in chosen]
        pairs = list(zip(chosen, counts, strict=True))
        table.write(step := Step([Entry([0], n * PAGE_TOKENS - 1, own) for own, n in pairs]))
        for (own, count), offset in zip(pairs, step.page_table("page").offsets, strict=True):
            assert table.pages[offset : offset + count].tolist() == own[:count]

"""Spans, and `trace.json`."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rljob.stats.summary import MOST_INTERVALS, Spans, joined
from rljob.stats.timeline import Timeline, read_trace

intervals = st.lists(st.tuples(st.integers(0, 200), st.integers(1, 5)).map(lambda pair: (pair[0], sum(pair))))


def covered(spans):
    return {second for start, end in spans for second in range(start, end)}


@given(intervals, st.integers(1, 8))
def test_joining_loses_no_time_and_closes_only_the_shortest_gaps(spans, most):
    apart, few = joined(spans), joined(spans, most)
    assert covered(apart) == covered(spans) <= covered(few)
    gaps, kept = (sorted(after[0] - before[1] for before, after in pairwise(each)) for each in (apart, few))
    assert all(gap > 0 for gap in gaps) and kept == gaps[max(0, len(gaps) - most + 1) :]


def test_what_travels_is_bounded():
    spans = Spans()
    for second in range(1000):
        spans.add("generate", second, second + 0.5)
    (kept,) = spans.tracks.values()
    assert len(kept) <= MOST_INTERVALS and (kept[0][0], kept[-1][1]) == (0, 999.5)


def test_the_trace_keeps_the_latest_spans_on_threads_where_none_overlap():
    timeline = Timeline(5)
    for second in range(0, 100, 10):
        spans = Spans()
        spans.add("generate", second, second + 2)
        spans.add("generate", second + 1, second + 3)
        spans.claim("producer 0")
        spans.add("train", second + 3, second + 4.5)
        timeline.merge(spans)
    text = timeline.render()
    assert read_trace(text) == {
        ("driver", "train"): [(73, 74.5), (83, 84.5), (93, 94.5)],
        ("producer 0", "generate"): [(80, 83), (90, 93)],
    }
    events = json.loads(text)["traceEvents"]
    named = {(event["pid"], event["tid"]): event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert all(named[event["pid"], event["tid"]] == event["name"] for event in events if event["ph"] == "X")
    assert Timeline(5, read_trace(text)).render() == text


@pytest.mark.parametrize("text", [b"", b"[]", b"{}", b'{"traceEvents": [{"name": "x", "ph": "X"}]}', b"\xff"])
def test_another_file_is_no_trace(text):
    with pytest.raises(ValueError):
        read_trace(text)

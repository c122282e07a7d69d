"""When a client counts as doubted, and a score as fallen."""

import numpy as np
import pytest
import torch

from hedgerow.aggregation.updates import NOT_FINITE, Updates
from hedgerow.runs.standing import Standing
from hedgerow.server.signs import IGNORED, JUMPED, REFUSED, DoubtWatch, ScoreWatch, relative_lengths

QUIET = {"trust": [0.25] * 4, "dropped": {}, "skipped": None}


def events(watch, records):
    found = []
    for number, record in enumerate(records, 1):
        for event in watch.events(QUIET | {"round": number} | record):
            watch.standing.note(event)
            found.append(event)
    return found


def doubts(records, standing=None):
    found = events(DoubtWatch(standing or Standing()), records)
    return [(event["round"], event["client"], event.get("reason")) for event in found]


def lengths(*own):
    return [{"lengths": {0: 1.0, 1: length}} for length in own]


def test_a_doubt_needs_three_signs_and_is_not_raised_again_while_it_flickers():
    sign = {"doubts": {2: "why"}}
    assert doubts([sign, {}, {}] * 10) == []
    assert doubts([sign] * 3 + ([{}] * 19 + [sign]) * 2 + [{}] * 20 + [sign] * 3) == [
        (3, 2, "why"),
        (63, 2, None),
        (66, 2, "why"),
    ]


def test_a_rule_that_gives_no_reasons_doubts_by_its_trust_unless_it_picks_one_client():
    assert doubts([{"trust": [0.33, 0.33, 0.33, 0.01]}] * 10) == [(8, 3, IGNORED)]
    assert doubts([{"trust": [1, 0, 0, 0]}] * 30) == []


def test_absence_is_no_sign_but_broken_replies_are():
    record = {"trust": [0.5, 0.5, 0, 0], "dropped": {"2": "not connected", "3": NOT_FINITE}}
    assert doubts([record] * 30) == [(3, 3, REFUSED)]


def test_a_sampled_client_is_judged_on_its_own_rounds():
    drawn, passed_over = {"clients": [1, 2, 3, 70], "doubts": {70: "why"}}, {"clients": [1, 2, 3, 4]}
    assert doubts(([drawn] + [passed_over] * 30) * 3) == [(63, 70, "why")]


def test_a_jump_in_length_is_a_sign_and_a_long_or_slowly_growing_update_is_not():
    assert doubts(lengths(*[1] * 5, *[6] * 50)) == [(8, 1, JUMPED)]
    assert doubts(lengths(*[6] * 50)) == doubts(lengths(*1.05 ** np.arange(50))) == []
    assert doubts(lengths(*[1] * 5, 6, 6, *[1] * 5)) == doubts(lengths(*[0.1] * 5, *[1] * 5)) == []


def test_a_restart_does_not_learn_a_doubted_clients_length_as_its_usual():
    doubts(lengths(*[1] * 5, *[6] * 5), standing := Standing())
    assert doubts(lengths(*[6] * 50), standing) == []
    assert doubts(lengths(*[1] * 20), standing) == [(20, 1, None)]


def test_lengths_are_multiples_of_the_median_of_the_finite_updates():
    matrix = torch.tensor([[3, 4, 9], [6, 8, 9], [0, 20, 9], [torch.nan, 0, 0], [3e38, 3e38, 0]])
    assert relative_lengths(Updates([1, 2, 5, 7, 8], matrix), 2) == {1: 0.33, 2: 0.67, 5: 1.33, 8: 1e6}
    assert relative_lengths(Updates([1, 2, 3], torch.zeros(3, 2)), 2) == {}


@pytest.mark.parametrize(
    ("metric", "scores", "expected"),
    [
        ("accuracy", [0.1, 0.5, 0.9, 0.9, 0.2, 0.2, 0.9, 0.9], [(5, "score fell"), (8, "score recovered")]),
        ("accuracy", [0.9, 0.9, 0.84, 0.84, 0.84], [(4, "score fell")]),
        ("accuracy", [0.8, 0.8, 0.99, 0.8, 0.73, 0.8, 0.8], []),
        ("loss", [9, 2, 1, 1, 1.4, 1, 3, 3], [(7, "score fell")]),
    ],
)
def test_a_fall_is_told_once_and_luck_is_none(metric, scores, expected):
    found = events(ScoreWatch(Standing()), [{metric: score} for score in scores])
    assert [(event["round"], event["event"]) for event in found] == expected


def test_a_score_on_few_rows_must_fall_further():
    def falls(rows):
        return events(ScoreWatch(Standing()), [{"accuracy": a, "scored_rows": rows} for a in (0.8, 0.8, 0.72, 0.72)])

    assert falls(5000) and not falls(50)

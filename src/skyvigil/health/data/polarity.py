"""Which label means healthy, from the labels' spellings and the name of their column."""

import re
from collections.abc import Mapping
from typing import Literal

Polarity = Literal["health", "fault", "ambiguous", "class", "unknown"]

# Labels that mean healthy in a column of any name.
_HEALTHY_LABELS = {"healthy", "nominal", "normal", "ok", "okay", "good", "pass", "passed", "valid"}
_HEALTHY_LABELS |= {"no fault", "no failure", "no anomaly", "fault free"}
# Beside a fault's name these can only mean its absence, whereas F may be "fail" and off a fault.
_ABSENCE_LABELS = {"0", "no", "n", "none", "negative"}
# Labels that only answer the column's name. `normalize_category` spells true and false as 1 and 0.
_TRUE_LABELS = {"1", "yes", "y", "t", "on", "positive", "pos"}
_FALSE_LABELS = {"0", "no", "n", "f", "off", "negative", "neg", "none"}

_HEALTH_WORD = (
    r"healthy|ok|okay|passed|passes|passing|valid|validity|good|nominal|normal|success\w*|succeeded"
    r"|alive|working|operational|serviceable|airworthy|functional|available|accepted|intact|fine"
    r"|stable|correct|compliant|conforming|usable|survived|online|operative|operable"
)
_FAULT_WORD = (
    r"fault\w*|fail\w*|anomal\w*|err|errors?|alarm\w*|alerts?|bad|broken|defect\w*|damage\w*"
    r"|outliers?|warn\w*|degraded|malfunction\w*|problems?|rejected|abnormal|nok|ko|nogo"
    r"|leak\w*|crack\w*|stall|stalled|surge|icing|attack|overheat\w*|stuck|tripped|worn|outage"
)
_NEGATIONS = "not|no|non|un|in|without|never"
# Idioms, rewritten in the words above. Alone, `out`, `off` and `limits` have no polarity.
_REWRITES = [
    (r"^(is|has)(?=\w\w)|\b(is|has) ", ""),
    (r"\b(in|within) (spec|tolerance|limits|range)\b", "ok"),
    (r"\b(out|out of|outside|over) (spec|tolerance|limits|range)\b|\boff ?nominal", "not ok"),
    (r"\bin ", ""),
    (r"\B(less|free)\b", " free"),
    # Before another noun, a pass is a satellite's.
    (r"\bpass(?=$| fail| flag)", "passed"),
]
_MAX_NAME_WORDS = 32
# Real tables use these with either polarity: `status` is 1 for running, and 0 for no error.
_AMBIGUOUS_WORD = r"health|status|state|flag|result|outcome|quality|condition|check|qc|safe|go"
# By the convention of machine learning, class 1 is the one to detect.
_CLASS_WORD = r"labels?|class|target|y|truth"
# Where the name says nothing, 0 means healthy only if it is frequent enough to be the usual state.
_MIN_FALSE_FRACTION = {"class": 1 / 3, "unknown": 2 / 3}


def classify_column_name(name: str) -> Polarity:
    """Return what a true value means in a column called `name`, such as `isOK` or `not_ok`."""
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)[:_MAX_NAME_WORDS]).lower()
    for pattern, replacement in _REWRITES:
        words = re.sub(pattern, replacement, words)
    polarities = {
        is_health == (len(re.findall(_NEGATIONS, match[1])) % 2 == bool(match[2]))
        for is_health, pattern in [(True, _HEALTH_WORD), (False, _FAULT_WORD)]
        for match in re.finditer(rf"\b((?:(?:{_NEGATIONS}) ?)*)(?:{pattern})\b( free)?", words)
    }
    if len(polarities) == 1:
        return "health" if polarities.pop() else "fault"
    if polarities or re.search(rf"\b({_AMBIGUOUS_WORD})\b", words):
        return "ambiguous"
    return "class" if re.search(rf"\b({_CLASS_WORD})\b", words) else "unknown"


def is_flag(labels: set[str]) -> bool:
    """Return whether the normalized categories in `labels` are only spellings of true and false."""
    return labels <= _TRUE_LABELS | _FALSE_LABELS


def find_healthy_labels(name: str, row_counts: Mapping[str, int]) -> list[str]:
    """Return the labels that may mean healthy; exactly one if the column settles it.

    Args:
        name: the name of the column of labels.
        row_counts: the number of rows for each label's normalized category.
    """
    labels, polarity = set(row_counts), classify_column_name(name)
    false_labels = sorted(labels & _FALSE_LABELS)
    if named := sorted(labels & _HEALTHY_LABELS):
        return named + false_labels
    if polarity == "health":
        is_score = any(label.isdecimal() for label in labels - {"0", "1"})
        return [] if is_score else sorted(labels & _TRUE_LABELS)
    false_count = sum(map(row_counts.__getitem__, false_labels))
    false_fraction = false_count / sum(row_counts.values())
    if len(labels) == 1 or (polarity == "fault" and is_flag(labels)):
        return false_labels
    if is_flag(labels):
        is_usual = polarity != "ambiguous" and false_fraction >= _MIN_FALSE_FRACTION[polarity]
        return false_labels if is_usual else []
    # A rare 0 among the codes of a `status` or a `quality` may as well be the worst grade.
    if polarity == "ambiguous" and 2 * false_count < max(row_counts.values()):
        return sorted(labels & {"none"})
    return sorted(labels & _ABSENCE_LABELS)

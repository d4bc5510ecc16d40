"""Vowpal Wabbit's JSON: plain examples, and the decision-service events that Personalizer logs."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from reweigh._support.labels import shown
from reweigh.io.readers.json_lines import json_object
from reweigh.io.readers.text import numbered_lines
from reweigh.io.readers.vw.text_examples import Example, finite, read_labels, read_played

_Object = dict[str, object]
_MARK = re.compile(r'"(_label\w+|_multi)"\s*:|"_label"\s*:\s*(\{|"\d+[: ])')
_DETAILS = ("Timestamp", "EventId")
_ENVELOPE = {"a", "c", "o", "p", "pdrop", "timestamp", "eventid", "version", "vwstate"}
_LINES_SURVEYED = 1_000


class _Repeated(list[object]):
    """The values of a key that one object has several times."""


def is_vw_json(lines: list[str]) -> bool:
    return any(line.startswith("{") and _MARK.search(line) for line in lines)


def json_examples(path: Path, encoding: str) -> Iterator[Example]:
    """An event marked `_skipLearn` comes without its label."""
    opening = islice(_records(path, encoding), _LINES_SURVEYED)
    votes = Counter(_first_action(record) for _, record in opening if isinstance(record, dict))
    usual_first = int(votes[1] >= votes[0])
    for number, record in _records(path, encoding):
        try:
            if isinstance(record, str):
                raise ValueError(record)
            yield _example(number, record, usual_first)
        except ValueError as error:
            yield Example(number, flaw=str(error))
        except RecursionError:
            yield Example(number, flaw="the context is nested too deeply")


def _records(path: Path, encoding: str) -> Iterator[tuple[int, _Object | str]]:
    """Each line's object, or what is wrong with it. A service's checkpoints are passed over."""
    decoder = json.JSONDecoder(object_pairs_hook=_with_repeats)
    for number, line in numbered_lines(path, encoding):
        is_checkpoint = re.match(r"\s*(\[|#|//|checkpoint)", line, re.I) and not _MARK.search(line)
        if line.strip() and not is_checkpoint:
            yield number, json_object(line, decoder)


def _with_repeats(pairs: list[tuple[str, object]]) -> _Object:
    """To Vowpal Wabbit a repeated key is one more feature. JSON's readers keep only the last."""
    record = dict(pairs)
    if len(record) < len(pairs):
        values: dict[str, _Repeated] = {}
        for key, value in pairs:
            values.setdefault(key, _Repeated()).append(value)
        record |= {key: many for key, many in values.items() if many[1:] and key[:1] != "_"}
    return record


def _is_event(record: _Object) -> bool:
    """Whether the features are under `c`. A plain example may have features called `a` or `c`."""
    context, ranked, logged = (record.get(key) for key in "cap")
    marks = isinstance(context, dict) + isinstance(ranked, list)
    if not marks or "_multi" in record:
        return False
    marks += isinstance(logged, list) + (isinstance(context, dict) and "_multi" in context)
    return marks > 1 or all(key in _ENVELOPE or key.startswith("_") for key in record)


def _first_action(record: _Object) -> int | None:
    """Whether `a` counts from 0 or from 1, if this event tells."""
    ranked, index = record.get("a"), record.get("_labelIndex")
    if not isinstance(ranked, list) or not ranked:
        return None
    if 0 in ranked:
        return 0
    if ranked[1:] and all(action + 1 in ranked for action in range(len(ranked))):
        return 1
    if isinstance(index, int) and (index in ranked) != (index + 1 in ranked):
        return int(index + 1 in ranked)
    return None


def _example(line: int, record: _Object, usual_first: int) -> Example:
    event = _lowered(record)
    is_event = _is_event(event)
    context = event.get("c", {}) if is_event else record
    if not isinstance(context, dict) or not isinstance(actions := context.get("_multi", []), list):
        raise ValueError("the context 'c' must be an object, and its '_multi' a list of actions")
    if "_slots" in context or "_outcomes" in event or "_label_ca" in event:
        raise ValueError("events with slots or continuous actions are not rounds of one action")
    about = set() if is_event else {*_DETAILS, "pdrop"}
    example = Example(line, list(_features(_without(context, about), "")))
    example.details = {
        name: str(event[name.lower()]) for name in _DETAILS if event.get(name.lower()) is not None
    }
    own_labels = {}
    for action, item in enumerate(actions, start=1):
        if isinstance(item, dict) and (keys := {k for k in item if k.startswith("_label")}):
            own_labels[action], item = _label_text(_lowered(item)), _without(item, keys)
        example.action_features.append(
            [*(_features(item, "") if isinstance(item, dict) else _values("action", item))]
        )
    listed = _listed(event, "a") if is_event else []
    first = 0 if 0 in listed and len(listed) not in listed else usual_first
    ranked = [_whole("action in 'a'", item, first) + 1 - first for item in listed]
    if len(set(ranked)) < len(ranked):
        raise ValueError("'a' lists an action twice")
    if actions and max(ranked, default=0) > len(actions):
        raise ValueError(
            f"'a' lists action {max(ranked) - 1 + first}, but '_multi' describes {len(actions)}"
        )
    example.offered = ranked if len(ranked) >= len(actions) else list(range(1, len(actions) + 1))
    if event.get("_skiplearn"):
        return example
    if isinstance(text := event.get("_label"), str) and not actions:
        read_labels(example, text.split())
    elif any(key.startswith("_label") for key in event):
        logged = [finite("probability in 'p'", p) for p in _listed(event, "p")] if is_event else []
        _read_label(example, event, ranked, logged, first)
    elif own_labels:
        example.action = list(own_labels)[read_played(example, list(own_labels.values()))]
    example.kept_share = 1 - finite("'pdrop'", event.get("pdrop", 0))
    if not 0 < example.kept_share <= 1:
        raise ValueError(f"'pdrop' must be at least 0 and below 1, not {event['pdrop']}")
    return example


def _read_label(
    example: Example, event: _Object, ranked: list[int], logged: list[float], first: int
) -> None:
    label = _label_parts(event)
    if "_labelindex" in event:
        example.action = _whole("'_labelIndex'", event["_labelindex"], 0) + 1
    else:
        example.action = _whole("'_label_Action'", label.get("action"), first)
        # Beside an `a` from 0 it may count either way, but the played action is ranked first.
        example.action += not first and ranked[:1] != [example.action]
    example.cost = finite("cost '_label_cost'", label.get("cost"))
    if logged and len(logged) != len(ranked):
        raise ValueError(
            f"'p' has {len(logged)} probabilities for the {len(ranked)} actions in 'a'"
        )
    by_action = dict(zip(ranked, logged, strict=False))
    stated = label.get("probability", by_action.get(example.action))
    example.propensity = finite("propensity '_label_probability'", stated)
    # With only the best few actions listed, the others' probabilities are unknown.
    if logged and len(ranked) >= len(example.action_features):
        example.probabilities = logged
    if (original := event.get("_original_label_cost")) is not None:
        example.original_cost = finite("cost '_original_label_cost'", original)


def _label_parts(record: _Object) -> _Object:
    """The action, cost and probability: from `_label`, as text or an object, or from `_label_*`."""
    label = record.get("_label")
    if isinstance(label, str):
        label = dict(zip(("action", "cost", "probability"), label.split(":", 2), strict=False))
    parts = {key[7:]: value for key, value in record.items() if key.startswith("_label_")}
    return parts | _lowered(label) if isinstance(label, dict) else parts


def _label_text(record: _Object) -> str:
    parts = _label_parts(record)
    return ":".join(["0", *(str(parts[key]) for key in ("cost", "probability") if key in parts)])


def _lowered(record: _Object) -> _Object:
    return {key.lower(): value for key, value in record.items()}


def _without(record: _Object, keys: set[str]) -> _Object:
    return {key: value for key, value in record.items() if key not in keys}


def _listed(event: dict[str, object], key: str) -> list[object]:
    items = event.get(key, [])
    if not isinstance(items, list):
        raise ValueError(f"{key!r} must be a list, not {shown(str(items))}")
    return items


def _whole(what: str, value: object, lowest: int) -> int:
    number = finite(what, value)
    if not number.is_integer() or number < lowest:
        raise ValueError(f"the {what} must be a whole number from {lowest}, not {shown(value)}")
    return int(number)


def _features(namespace: dict[str, object], prefix: str) -> Iterator[tuple[str, float | str]]:
    for key, value in namespace.items():
        if key == "_text" and isinstance(value, str):
            yield from ((prefix + word, 1.0) for word in value.split())
        elif not key.startswith("_"):
            yield from _values(prefix + key, value)


def _values(name: str, value: object) -> Iterator[tuple[str, float | str]]:
    if isinstance(value, dict):
        yield from _features(value, f"{name}^")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            unnumbered = isinstance(item, dict | str) or isinstance(value, _Repeated)
            yield from _values(name if unnumbered else f"{name}^{index}", item)
    elif isinstance(value, str):
        yield name, value
    elif value is not None:
        yield (
            name,
            finite(f"feature {shown(name)}", int(value) if isinstance(value, bool) else value),
        )

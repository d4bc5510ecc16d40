"""Vowpal Wabbit's examples: `--cb` and `ca` lines, multi-line text, plain JSON and dsjson."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice, zip_longest
from pathlib import Path

from reweigh._support.labels import shown
from reweigh.io.readers.json_lines import json_object
from reweigh.io.readers.source_table import MAX_COLUMNS
from reweigh.io.readers.text import numbered_lines

Features = list[tuple[str, float | str]]
_Lines = list[tuple[int, str]]
_LINE = re.compile(
    r"\s*(shared\b[^|,;]*|((ccb|slates) (shared|action|slot)|ca [-\d])[^|]*"
    r"|(\d+(:[^\s:|]+)? +)*\d+:[^\s:|]+:[^\s:|]+[^|,;]*|)\|[^|](.*[^|])?$"
)
# Without a label, a line has at most the allowed actions and a tag before its features.
_UNLABELLED = re.compile(r"""(\d+\s+)*('\S*\s+|[^\s|,;"]*)\|""")
_NO_HEADER = re.compile(r"\d+\s|'\S*\s+\||[^|]*\|.*\w[:=]\S")
_COMMENTS = "#", "//"
_OTHER_LABELS = {"ccb": "slots", "slates": "slots"}
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+")
_HAS_CHANCE = re.compile(r"[^:]*:[^:]*:(?!0*\.?0*$)")
_UNPLAYED_COSTS = (
    "The costs of unplayed actions, which {} give, are not used: a round's reward is that of the "
    "action with a probability."
)
_SLOT_FEATURES = (
    "A slot is known by its position, so its own features, which {} have, are not used."
)
_Object = dict[str, object]
_MARK = re.compile(r'"(_label\w+|_multi)"\s*:|"_label"\s*:\s*(\{|"\d+[: ])')
_DETAILS = ("Timestamp", "EventId")
_ENVELOPE = {"a", "c", "o", "p", "pdrop", "timestamp", "eventid", "version", "vwstate"}
_OPENING_LINES = 1_000


class TextValue(str):
    """The `leeds` of `town:leeds`: a category, in the place where a number could stand."""


@dataclass
class Example:
    """One round, or one context to decide for. Actions count from 1."""

    line: int
    features: Features = field(default_factory=list)
    action: int | None = None
    cost: float = math.nan
    original_cost: float | None = None  # dsjson's `_original_label_cost`
    propensity: float = math.nan
    offered: list[int] | None = None
    probabilities: list[float] | None = None  # in the order of `offered`
    action_features: list[Features] = field(default_factory=list)
    kept_share: float = 1.0  # of such rounds, after the logger dropped some
    details: dict[str, str] = field(default_factory=dict)  # an event's time and id, by name
    eval_action: int | None = None  # what a candidate policy would have played
    remarks: list[str] = field(default_factory=list)  # warnings, with {} for how many examples
    flaw: str | None = None
    position: int | None = None  # from 1, if it is one slot of an event
    amount: float | None = None  # of a `ca` label; `action` is then 1, and `propensity` a density

    @property
    def highest_action(self) -> int:
        return max(self.action or 0, self.eval_action or 0, *(self.offered or ()))


def examples_of(
    path: Path, format: str, encoding: str, n_actions: int | None = None
) -> Iterator[Example]:
    """`n_actions`, if known, helps to tell the two text formats apart in a file without labels."""
    if format == "dsjson":
        return _json_examples(path, encoding)
    return _text_examples(path, encoding, n_actions)


def is_vw_text(lines: list[str]) -> bool:
    """Unlabelled rows could be a table's between bars, unless the first is no header."""
    lines = [line for line in lines if not line.startswith(_COMMENTS)]
    if 2 * sum(bool(_LINE.match(line)) for line in lines) > len(lines):
        return True
    fitting = sum(bool(_LINE.match(line) or _UNLABELLED.match(line)) for line in lines)
    return 2 * fitting > len(lines) and bool(_NO_HEADER.match(lines[0]) and "|" in lines[0])


def _text_examples(path: Path, encoding: str, n_actions: int | None) -> Iterator[Example]:
    def lines() -> Iterator[tuple[int, str]]:
        return (
            entry for entry in numbered_lines(path, encoding) if not entry[1].startswith(_COMMENTS)
        )

    opening = list(islice(lines(), 2 * MAX_COLUMNS))
    for number, line in opening:
        if (kind := line.lstrip().partition(" ")[0]) in _OTHER_LABELS:
            raise ValueError(
                f"{path}, line {number}: {kind!r} examples have {_OTHER_LABELS[kind]}, and are "
                "not rounds of one action from a set. Only --cb, --cb_adf and ca labels are read"
            )
    has_amounts = any(line.split()[:1] == ["ca"] for _, line in opening)
    multi_line = not has_amounts and _is_multi_line(list(_groups(opening)), n_actions)
    has_eval_labels = not (multi_line or has_amounts) and _has_eval_labels(opening)
    for group in _groups(lines()) if multi_line else ([e] for e in lines() if e[1].strip()):
        example = Example(group[0][0])
        try:
            if multi_line:
                _read_group(example, group)
            else:
                labels, body = _parts(group[0][1])
                if has_eval_labels and labels and ":" not in labels[0]:
                    example.eval_action = _action(labels.pop(0))
                example.features = _features(body)
                _read_labels(example, labels)
        except ValueError as error:
            example = Example(example.line, flaw=str(error))
        yield example


def _groups(lines: Iterable[tuple[int, str]]) -> Iterator[_Lines]:
    for filled, group in groupby(lines, key=lambda entry: bool(entry[1].strip())):
        if filled:
            yield list(group)


def _is_multi_line(groups: list[_Lines], n_actions: int | None) -> bool:
    heads = [[line.partition("|")[0].strip() for _, line in group] for group in groups]
    if any(_is_shared(head) for group in heads for head in group):
        return True
    labels = [[head for head in group if ":" in head] for group in heads]
    # Beside the played action's label, the other lines may have costs without a probability.
    labels = [[head for head in found if head.count(":") > 1] or found for found in labels]
    longer = [len(found) for found, group in zip(labels, heads, strict=True) if len(group) > 1]
    if not any(labels):
        return len(longer) > 1 and max(map(len, heads)) <= (n_actions or MAX_COLUMNS)
    # Single lines never play action 0, which multi-line labels usually hold.
    if all(len(found) <= 1 for found in labels) and all(
        label.startswith("0:") for found in labels for label in found
    ):
        return bool(longer)
    return len(groups) > 1 and 2 * longer.count(1) > sum(map(bool, labels))


def _is_shared(head: str) -> bool:
    return head.split()[:1] == ["shared"]


def _has_eval_labels(lines: _Lines) -> bool:
    """Whether `2 1:0:0.5` is a candidate policy's action and a label, and no list of those allowed.

    A list of allowed actions varies in length or in order, and names no action twice.
    """
    heads = [_parts(line)[0] for _, line in lines if "|" in line]
    labelled = [head for head in heads if any(":" in word for word in head)]
    led = [head for head in labelled if ":" not in head[0]]
    if not led or any(":" not in word for head in labelled for word in head[1:]):
        return False
    return len(led) == len(labelled) or any(head[1].startswith(f"{head[0]}:") for head in led)


def _read_labels(example: Example, labels: list[str]) -> None:
    """The labels of a one-line example. Where it names several actions, only those are allowed."""
    if labels[:1] == ["ca"]:
        # A label may go on with `pdf` or `chosen_action`, which are a learner's own business.
        if labels[1:] and labels[1] not in ("pdf", "chosen_action"):
            _read_amount(example, labels[1].split(":"))
        return
    if costed := [label for label in labels if ":" in label]:
        label = costed[_read_played(example, costed)]
        example.action = _action(label)
    if len(labels) > bool(costed):
        example.offered = sorted({_action(label) for label in labels})


def _read_amount(example: Example, parts: Sequence[object]) -> None:
    if len(parts) != 3:
        raise ValueError("a label is ca action:cost:pdf. The density is never guessed")
    example.action = 1
    example.amount, example.cost, example.propensity = map(
        finite, ("action", "cost", "density"), parts
    )


def _read_played(example: Example, labels: list[str]) -> int:
    """Take the cost and the propensity from the one label that has both, and say which it is."""
    played = [index for index, label in enumerate(labels) if _HAS_CHANCE.match(label)] or [0]
    if len(played) > 1:
        raise ValueError("a round has one played action, but this one gives several a probability")
    parts = labels[played[0]].split(":")
    if len(parts) != 3:
        raise ValueError(
            f"a label is action:cost:probability, not {shown(':'.join(parts))}. The probability "
            "is the propensity, which is never guessed"
        )
    example.cost, example.propensity = finite("cost", parts[1]), finite("probability", parts[2])
    example.remarks += [_UNPLAYED_COSTS] * (len(labels) > 1)
    return played[0]


def _read_group(example: Example, group: _Lines) -> None:
    labels: list[str] = []
    places: list[tuple[int, int]] = []  # each label's action and line
    for example.line, line in group:
        found, body = _parts(line)
        if _is_shared(line.partition("|")[0]):
            if example.line != group[0][0]:
                raise ValueError(
                    "a shared line starts an example, so an empty line must be above it"
                )
            example.features = _features(body)
            continue
        for word in (word for word in found if ":" not in word and not word.isdigit()):
            raise ValueError(f"a label is action:cost:probability, not {shown(word)}")
        example.action_features.append(_features(body))
        if len(example.action_features) > MAX_COLUMNS:
            raise ValueError(f"the example is past the limit of {MAX_COLUMNS:,} actions")
        labels += found
        places += [(len(example.action_features), example.line)] * len(found)
    played = [
        place for place, label in zip(places, labels, strict=True) if _HAS_CHANCE.match(label)
    ]
    example.line = (played[1:] or played or places or [(0, group[0][0])])[0][1]
    if played[1:]:
        raise ValueError(
            f"line {played[0][1]} already labels this example, which can play one action"
        )
    if labels:
        example.action = places[_read_played(example, labels)][0]
    example.offered = list(range(1, len(example.action_features) + 1))
    if not example.offered:
        raise ValueError("the example has no action lines")


def _parts(line: str) -> tuple[list[str], str]:
    """The labels and the features. A word that touches the bar, or starts with ', is a tag."""
    head, bar, body = line.partition("|")
    if not bar:
        raise ValueError(
            f"a VW line has a '|' before its features, but this is {shown(line.strip())}"
        )
    words = head.split()
    if words and not head[-1].isspace() and not re.match(r"\d+:", words[-1]):
        words.pop()
    return [word for word in words if not word.startswith("'")], body


def _action(label: str) -> int:
    text = label.partition(":")[0]
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < 1:
        raise ValueError(f"the action must be a whole number from 1, not {shown(text)}")
    return int(text)


def _features(body: str) -> Features:
    features: Features = []
    for section in body.split("|"):
        words, prefix, scale = section.split(), "", 1.0
        if section[:1].strip():
            namespace, colon, weight = words.pop(0).partition(":")
            prefix, scale = f"{namespace}^", finite("namespace's weight", weight) if colon else 1.0
        unnamed = 0
        for word in words:
            name, colon, value = word.partition(":")
            if not name:
                name, unnamed = f":{unnamed}", unnamed + 1
            if _is_text(value):
                features.append((prefix + name, TextValue(value)))
            elif colon:
                amount = scale * finite(f"value of feature {shown(name)}", value)
                features.append((prefix + name, amount))
            elif "=" in name[1:-1]:
                name, _, category = name.partition("=")
                features.append((prefix + name, category))
            else:
                features.append((prefix + name, scale))
    return features


def _is_text(value: str) -> bool:
    """`nan` and `1,5` are numbers gone wrong, and no categories."""
    if not value:
        return False
    try:
        float(value)
    except ValueError:
        return not _DECIMAL_COMMA.fullmatch(value)
    return "_" in value


def finite(what: str, value: object) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number) or "_" in str(value):
        found = "but it is missing" if value is None else f"not {shown(str(value))}"
        raise ValueError(f"the {what} must be a finite number, {found}")
    return number


class _Repeated(list[object]):
    """The values of a key that one object has several times."""


def is_vw_json(lines: list[str]) -> bool:
    return any(line.startswith("{") and _MARK.search(line) for line in lines)


def _json_examples(path: Path, encoding: str) -> Iterator[Example]:
    """An event marked `_skipLearn` comes without its label."""
    opening = islice(_records(path, encoding), _OPENING_LINES)
    votes = Counter(_first_action(record) for _, record in opening if isinstance(record, dict))
    usual_first = int(votes[1] >= votes[0])
    for number, record in _records(path, encoding):
        try:
            if isinstance(record, str):
                raise ValueError(record)
            yield from _slots(_example(number, record, usual_first), record)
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
    about = set() if is_event else {*_DETAILS, "pdrop"}
    example = Example(line, list(_json_features(_without(context, about), "")))
    example.details = {
        name: str(event[name.lower()]) for name in _DETAILS if event.get(name.lower()) is not None
    }
    own_labels = {}
    for action, item in enumerate(actions, start=1):
        if isinstance(item, dict) and (keys := {k for k in item if k.startswith("_label")}):
            own_labels[action], item = _label_text(_lowered(item)), _without(item, keys)
        example.action_features.append(
            [*(_json_features(item, "") if isinstance(item, dict) else _values("action", item))]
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
    if isinstance(label := event.get("_label_ca"), dict):
        _read_amount(example, [label.get(key) for key in ("action", "cost", "pdf_value")])
    elif isinstance(text := event.get("_label"), str) and not actions:
        _read_labels(example, text.split())
    elif any(key.startswith("_label") for key in event):
        logged = [finite("probability in 'p'", p) for p in _listed(event, "p")] if is_event else []
        _read_label(example, event, ranked, logged, first)
    elif own_labels:
        example.action = list(own_labels)[_read_played(example, list(own_labels.values()))]
    example.kept_share = 1 - finite("'pdrop'", event.get("pdrop", 0))
    if example.amount is not None and example.kept_share != 1:
        raise ValueError("events with continuous actions cannot be read with 'pdrop'")
    if not 0 < example.kept_share <= 1:
        raise ValueError(f"'pdrop' must be at least 0 and below 1, not {event['pdrop']}")
    return example


def _slots(whole: Example, record: _Object) -> list[Example]:
    """The event itself, or an example for each of its slots.

    A slot's probabilities are those given what the slots before it took. So the played action's is
    multiplied by its chance of being passed over in each of those. One over that is an unbiased
    weight for that action in that slot, and every action that the slot admits counts as offered.
    """
    event = _lowered(record)
    context = event.get("c") if _is_event(event) else record
    assert isinstance(context, dict | None)
    slots, outcomes = _listed(context or {}, "_slots"), _listed(event, "_outcomes")
    if not (slots or outcomes):
        return [whole]
    if whole.action is not None or (slots and outcomes and len(slots) != len(outcomes)):
        raise ValueError(
            "each slot needs an outcome with its own cost, which a slate does not have"
        )
    examples, left = [], dict[int, float]()  # each action's chance of not having been taken
    for position, (slot, outcome) in enumerate(zip_longest(slots, outcomes, fillvalue={}), start=1):
        if not (isinstance(slot, dict) and isinstance(outcome, dict)):
            raise ValueError("each of '_slots' and of '_outcomes' must be an object")
        admitted = [_whole("action in '_inc'", item, 0) + 1 for item in _listed(slot, "_inc")]
        remarks = [_SLOT_FEATURES] * any(_json_features(slot, ""))
        example = replace(whole, position=position, offered=admitted or whole.offered)
        examples.append(example)
        if outcome and not event.get("_skiplearn"):
            ranked = [_whole("action in '_a'", item, 0) + 1 for item in _listed(outcome, "_a")]
            logged = [finite("probability in '_p'", p) for p in _listed(outcome, "_p")]
            if not len(ranked) == len(logged) == len({*ranked}) or abs(sum(logged) - 1) > 0.01:
                raise ValueError("a slot's '_p' must hold the chances of the actions in its '_a'")
            example.action, example.remarks = ranked[0], remarks
            example.cost = finite("cost '_label_cost'", outcome.get("_label_cost"))
            example.propensity = logged[0] * left.get(ranked[0], 1)
            left |= {a: left.get(a, 1) * (1 - p) for a, p in zip(ranked, logged, strict=True)}
    return examples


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


def _json_features(namespace: dict[str, object], prefix: str) -> Iterator[tuple[str, float | str]]:
    for key, value in namespace.items():
        if key == "_text" and isinstance(value, str):
            yield from ((prefix + word, 1.0) for word in value.split())
        elif not key.startswith("_"):
            yield from _values(prefix + key, value)


def _values(name: str, value: object) -> Iterator[tuple[str, float | str]]:
    if isinstance(value, dict):
        yield from _json_features(value, f"{name}^")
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

"""The decision-service JSON that Vowpal Wabbit and Azure Personalizer log."""

import json
from collections.abc import Iterator
from pathlib import Path

from reweigh._support.wording import shown
from reweigh.formats.readers._json_lines import json_object
from reweigh.formats.readers._text import numbered_lines
from reweigh.formats.readers.vw._text_examples import Example, finite


def dsjson_examples(path: Path, encoding: str) -> Iterator[Example]:
    """An event marked `_skipLearn` comes without its label."""
    decoder = json.JSONDecoder()
    for number, line in numbered_lines(path, encoding):
        if not line.strip():
            continue
        event = json_object(line, decoder)
        if isinstance(event, str):
            yield Example(number, flaw=event)
            continue
        try:
            yield _example(number, {key.lower(): value for key, value in event.items()})
        except ValueError as error:
            yield Example(number, flaw=str(error))
        except RecursionError:
            yield Example(number, flaw="the context is nested too deeply")


def _example(line: int, event: dict[str, object]) -> Example:
    context = event.get("c", {})
    if not isinstance(context, dict) or not isinstance(context.get("_multi", []), list):
        raise ValueError("the context 'c' must be an object, and its '_multi' a list of actions")
    if "_slots" in context or "_outcomes" in event or "_label_ca" in event:
        raise ValueError("events with slots or continuous actions are not rounds of one action")
    example = Example(line, list(_features(context, "")))
    example.action_features = [
        json.dumps(item, sort_keys=True) for item in context.get("_multi", [])
    ]
    for name in ("Timestamp", "EventId"):
        if event.get(name.lower()) is not None:
            example.details[name] = str(event[name.lower()])
    ranked = [_whole("action in 'a'", item, 1) for item in _listed(event, "a")]
    if len(set(ranked)) < len(ranked):
        raise ValueError("'a' lists an action twice")
    offered = len(example.action_features)
    if offered and max(ranked, default=0) > offered:
        raise ValueError(f"'a' lists action {max(ranked)}, but '_multi' describes {offered}")
    example.offered = ranked if len(ranked) >= offered else list(range(1, offered + 1))
    if event.get("_skiplearn") or not any(key.startswith("_label") for key in event):
        return example
    if "_labelindex" in event:
        example.action = _whole("'_labelIndex'", event["_labelindex"], 0) + 1
    else:
        example.action = _whole("'_label_Action'", event.get("_label_action"), 1)
    example.cost = finite("cost '_label_cost'", event.get("_label_cost"))
    logged = [finite("probability in 'p'", item) for item in _listed(event, "p")]
    if logged and len(logged) != len(ranked):
        raise ValueError(
            f"'p' has {len(logged)} probabilities for the {len(ranked)} actions in 'a'"
        )
    by_action = dict(zip(ranked, logged, strict=False))
    stated = event.get("_label_probability", by_action.get(example.action))
    example.propensity = finite("propensity '_label_probability'", stated)
    # With only the best few actions listed, the others' probabilities are unknown.
    example.probabilities = logged if logged and len(ranked) >= offered else None
    example.kept_share = 1 - finite("'pdrop'", event.get("pdrop", 0))
    if not 0 < example.kept_share <= 1:
        raise ValueError(f"'pdrop' must be at least 0 and below 1, not {event['pdrop']}")
    return example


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
            yield from _values(name if isinstance(item, dict | str) else f"{name}^{index}", item)
    elif isinstance(value, str):
        yield name, value
    elif value is not None:
        yield (
            name,
            finite(f"feature {shown(name)}", int(value) if isinstance(value, bool) else value),
        )

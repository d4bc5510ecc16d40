import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from command_line import call


def make_shop(rounds=3000, items=300, offer=5, seed=0, noise=0.3):
    """An item pays its quality, plus its style times the taste. The logger likes style."""
    rng = np.random.default_rng(seed)
    catalogue = pd.DataFrame(
        {
            "action": [f"item {i}" for i in range(items)],
            "quality": rng.normal(size=items).round(3),
            "style": rng.normal(size=items).round(3),
            "brand": rng.choice(["acme", "bolt", "cove"], items),
        }
    )
    offers = rng.random((rounds, items)).argsort(axis=1)[:, :offer]
    taste = rng.normal(size=rounds).round(3)
    quality, style = (catalogue[name].to_numpy()[offers] for name in ("quality", "style"))
    means = quality + taste[:, None] * style
    chances = 0.5 / offer + 0.5 * (style == style.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)
    places, rows = rng.multinomial(1, chances).argmax(axis=1), np.arange(rounds)
    labels = catalogue["action"].to_numpy()[offers]
    table = pd.DataFrame(
        {
            "id": rows + 2**60,
            "taste": taste,
            "offer": labels.tolist(),
            "action": labels[rows, places],
            "reward": (means[rows, places] + noise * rng.normal(size=rounds)).round(4),
            "propensity": chances[rows, places],
        }
    )
    by_round = catalogue.iloc[offers.ravel()].assign(id=table["id"].to_numpy().repeat(offer))

    def earned(picks, rows=slice(None)):
        return means[rows][labels[rows] == np.asarray(picks)[:, None]].sum() / len(picks)

    return SimpleNamespace(
        table=table,
        catalogue=catalogue,
        by_round=by_round,
        means=means,
        labels=labels,
        earned=earned,
    )


@pytest.fixture(scope="session")
def shop_of():
    return make_shop


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs a command in an empty folder, and gives its JSON, or its error's text."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        result = call(f"{line} --json")
        return result.stderr if result.exit_code else json.loads(result.stdout)

    return run

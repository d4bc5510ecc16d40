"""Score tests for which tokens bear on something, where there are too many to fit a model to each.

Each takes `pulls`: a row for each round, and columns whose means do not depend on a token that is
of no use, such as residuals.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import chdtrc

from reweigh.data.extras import mix
from reweigh.models.basis import Scaling
from reweigh.models.tokens import Tokens, one_a_row

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_PRODUCTS_AT_ONCE, _MOST_WORK, _FLIPS, _BINS = 120, 100_000_000, 24, 12
_PLAINLY, _CLEAR_STEP = 4.0, 4.5  # standard errors


def chances(
    flags: "csr_array", pulls: np.ndarray, modifiers: np.ndarray | None = None
) -> np.ndarray:
    """For each column of `flags`, the chance of so strong a tie to any of the pulls.

    A tie may also be one that turns on a column of `modifiers`.
    """
    return _least_chance(lambda squares: chdtrc(1, squares.max(axis=1)), flags, pulls, modifiers)


def chance_together(
    flags: "csr_array", pulls: np.ndarray, modifiers: np.ndarray | None = None
) -> float:
    """Likewise for all the columns at once, if they hardly overlap. So weak ties add up."""

    def chance(squares: np.ndarray) -> np.ndarray:
        return np.minimum(
            chdtrc(len(squares), squares.sum(axis=0).max()), len(squares) * chdtrc(1, squares.max())
        )

    return 2 * float(_least_chance(chance, flags, pulls, modifiers))


def chance_of_ranges(
    values: np.ndarray, pulls: np.ndarray, modifiers: np.ndarray | None = None
) -> float:
    """Likewise for the strongest of a number's ranges. A few values each get a range too."""
    from scipy.sparse import csr_array, hstack

    flags, (distinct, levels) = [bins_of(values)], np.unique(values, return_inverse=True)
    places = np.arange(count := flags[0].shape[1])[:, None]
    starts, stops = np.triu_indices(count, 1)
    flags[0] = flags[0] @ csr_array(1.0 * ((starts <= places) & (places < stops)))
    flags += [one_a_row(levels, len(distinct))] * (count < len(distinct) <= 2 * _BINS)
    found = chances(hstack(flags, "csr"), pulls, modifiers)
    # Neighbouring ranges are much alike, so they count for half a test each.
    return float(found.min(initial=1) * max(len(found) / 2, 1))


def bins_of(values: np.ndarray) -> "csr_array":
    """A 0/1 column for each of a few ranges that have about as many values."""
    distinct = np.unique(values)
    cuts = np.unique(np.quantile(values, np.arange(_BINS) / _BINS, method="lower"))
    cuts = distinct if len(distinct) <= _BINS else cuts
    return one_a_row(cuts.searchsorted(values, "right") - 1, len(cuts))


def clear_tokens(
    tokens: Tokens, pulls: np.ndarray, most: int, alpha: float, modifiers: np.ndarray | None = None
) -> np.ndarray:
    """The whole tokens with the strongest ties, of those that chance alone would not give."""
    whole = np.flatnonzero(tokens.vocabulary.is_whole)
    found = chances(tokens.flags(whole), pulls, modifiers)
    owners = tokens.vocabulary.owners[whole]
    tests = np.bincount(owners)[owners] * len(np.unique(owners))
    return _surest(whole, found, alpha / tests, most)


def telling_tokens(
    tokens: Tokens, pulls: np.ndarray, most: int, alpha: float, modifiers: np.ndarray | None = None
) -> np.ndarray:
    """As `clear_tokens`, and then the likelier ones of a feature that plainly matters."""
    clear = clear_tokens(tokens, pulls, most, alpha, modifiers)
    gap, error = excess(tied_squares(tokens, pulls, np.arange(len(pulls)))[..., :-1].sum(axis=2))
    owners, is_whole, _ = tokens.vocabulary
    others = np.setdiff1d(np.flatnonzero(is_whole & (gap > _PLAINLY * error)[owners]), clear)
    likely = _surest(others, chances(tokens.flags(others), pulls), 0.2, most - len(clear))
    return np.append(clear, likely)


def tied_squares(tokens: Tokens, pulls: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """For each owner, the sum of its tokens' squared ties to each pull, and to the sum of those.

    The first entry is what was seen. The others are what chance gives, since each cluster's pulls
    have a random sign there. So many weak ties show, though none would by itself.
    """
    owners, tokens = tokens.vocabulary.owners, tokens.in_single_precision()
    by_owner = one_a_row(owners, owners.max() + 1).T
    bits = mix(clusters.astype(np.uint64) + np.uint64(1))
    centre, found = tokens.sums(np.full((len(pulls), 1), 1 / len(pulls), "f4")), []
    for flip in range(_FLIPS + 1):
        signs = 1 - 2 * (bits >> np.uint64(flip) & np.uint64(flip > 0)).astype("f4")
        flipped = pulls.astype("f4") * signs[:, None]
        ties = tokens.sums(flipped) - centre * flipped.sum(axis=0)
        found.append(by_owner @ np.column_stack([ties, ties.sum(axis=1)]) ** 2)
    return np.array(found)


def excess(squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far some of the `tied_squares` are beyond chance, and the standard error of that."""
    usual = squares[1:].mean(axis=0)
    return squares[0] - usual, squares[1:].std(axis=0, ddof=1) + 1e-4 * np.abs(usual) + 1e-9


def clear_steps(features: np.ndarray, columns: np.ndarray, errors: np.ndarray) -> dict[int, float]:
    """By column, a threshold at which a model's errors jump, as they do at a rule's."""
    shares, steps = np.arange(1, len(errors)) / len(errors), {}
    spreads = np.sqrt(errors @ errors * (shares * (1 - shares)).clip(0.05) + 1e-12)
    for column in columns.tolist():
        values = features[order := features[:, column].argsort(), column]
        jumps = np.abs((errors - errors.mean())[order].cumsum()[:-1]) / spreads
        jumps *= values[1:] > values[:-1]
        if jumps[best := jumps.argmax()] > _CLEAR_STEP:
            steps[column] = values[best]
    return steps


def is_rough(values: np.ndarray, pulls: np.ndarray) -> bool:
    """Whether neighbouring values differ as much as any others, as only a code's do."""
    _, levels, counts = np.unique(values, return_inverse=True, return_counts=True)
    flags = one_a_row(levels, len(counts)).T
    pulls = pulls - pulls.mean(axis=0)
    sizes = counts[:, None]
    means = flags @ pulls / sizes
    variances = np.maximum(flags @ pulls**2 / sizes, pulls.var(axis=0) + 1e-12) / sizes
    steps = np.diff(means, axis=0) ** 2 / (variances[1:] + variances[:-1])
    # No single step counts for much, since a threshold makes one.
    surprise = (steps.clip(max=6).mean() - 1) * np.sqrt(len(steps) * max(pulls.shape[1] - 1, 1) / 3)
    return bool(
        surprise > _PLAINLY and steps.mean() - 1 > 0.6 * ((means**2 / variances).mean() - 1)
    )


def _least_chance(
    chance: Callable[[np.ndarray], np.ndarray],
    flags: "csr_array",
    pulls: np.ndarray,
    modifiers: np.ndarray | None,
) -> np.ndarray:
    """`chance` is that of the best column of some squared scores, as if it were the only one."""
    count = pulls.shape[1]
    plain = chance(_squared_scores(flags, pulls)) * count
    if modifiers is None:
        return plain
    most = max(_PRODUCTS_AT_ONCE, _MOST_WORK // (flags.nnz + 10 * len(pulls))) // count
    scores = Scaling.fit(modifiers).scores(modifiers)[:, :most]
    step = _PRODUCTS_AT_ONCE // count + 1
    if not scores.size:
        return plain
    blocks = (
        pulls[:, :, None] * scores[:, None, at : at + step]
        for at in range(0, scores.shape[1], step)
    )
    found = np.min(
        [chance(_squared_scores(flags, each.reshape(len(pulls), -1))) for each in blocks], axis=0
    )
    return 2 * np.minimum(plain, found * count * scores.shape[1])


def _surest(
    tokens: np.ndarray, found: np.ndarray, bar: float | np.ndarray, most: int
) -> np.ndarray:
    order = np.argsort(found, kind="stable")
    return tokens[order[(found < bar)[order]][:most]]


def _squared_scores(flags: "csr_array", pulls: np.ndarray) -> np.ndarray:
    """A rare flag's own rounds may by chance show too little noise, so that has a floor."""
    pulls = pulls - pulls.mean(axis=0)
    squares, sizes, mean = pulls**2, abs(flags).T, flags.mean(axis=0)[:, None]
    total = squares.sum(axis=0)
    own = sizes @ squares - 2 * mean * (flags.T @ squares) + mean**2 * total
    usual = (sizes.mean(axis=1)[:, None] - mean**2) * total
    return (flags.T @ pulls) ** 2 / (np.maximum(own, usual) + 1e-9 * total + 1e-300)

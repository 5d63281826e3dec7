"""The choice among candidates from their scores: by one criterion, or by the agreement of all.

No criterion is right alone. The BIC splits clusters that are not spherical, and the others merge clusters that are
close to each other. A vote by rank needs no common scale, and one criterion cannot outweigh two that agree.
"""

import numpy as np

# Each criterion with the direction in which it is better.
CRITERIA = {"bic": "lower", "calinski_harabasz": "higher", "davies_bouldin": "lower", "silhouette": "higher"}
CONSENSUS = "consensus"
CRITERION_CHOICES = (CONSENSUS, *CRITERIA)
# A criterion supports its three best candidates, whose scores are often close, but at most a quarter of all.
_SUPPORTED_COUNT, _SUPPORTED_FRACTION = 3, 0.25

type Scores = dict[str, np.ndarray]


def rank_candidates(scores: Scores, criterion: str) -> np.ndarray:
    """Return each candidate's rank from 1, with ties to the first, and infinity where its score is undefined."""
    values = scores[criterion] if CRITERIA[criterion] == "lower" else -scores[criterion]
    return np.where(np.isnan(values), np.inf, np.argsort(np.argsort(values, kind="stable")) + 1.0)


def choose_candidate(candidates: np.ndarray, scores: Scores, criterion: str) -> int | None:
    """Return the index of the best of the increasing `candidates`, or None if `criterion` is undefined for all."""
    if criterion == CONSENSUS and candidates[0] == 1 and rank_candidates(scores, "bic")[0] == 1:
        return 0  # Only the BIC is defined for one cluster.
    votes = sum(1 / rank_candidates(scores, name) for name in (CRITERIA if criterion == CONSENSUS else [criterion]))
    return int(np.argmax(votes)) if np.any(votes) else None


def list_supporting_criteria(scores: Scores, index: int) -> tuple[str, ...]:
    """Return the criteria that rank the candidate at `index` among their best."""
    max_rank = min(_SUPPORTED_COUNT, max(_SUPPORTED_FRACTION * len(scores["bic"]), 1))
    return tuple(name for name in CRITERIA if rank_candidates(scores, name)[index] <= max_rank)

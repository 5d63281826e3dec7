"""The selection step of greedy k-means++."""

import numpy as np

from daskmeans.kernels.compilation import inline, kernel


@inline
def _add_gains(gains: np.ndarray, trial_costs: np.ndarray, row: int, cost: float, weight: float) -> None:
    for trial in range(len(gains)):
        gain = cost - trial_costs[row, trial]
        gains[trial] += weight * (gain if gain > 0 else 0.0)


@kernel
def pick_trials(trial_costs: np.ndarray, weights: np.ndarray, costs: np.ndarray, picks: np.ndarray) -> int:
    """Repeatedly pick the trial center that lowers the weighted `costs` most, and lower them.

    `trial_costs` has the axes (row, trial). Fills `picks` while any trial gains, and returns their count.
    """
    gains = np.zeros(trial_costs.shape[1])
    fresh_gain = 0.0
    for count in range(len(picks)):
        # Incremental updates leave rounding errors relative to the largest gain, so recompute when far below it.
        for attempt in range(2):
            best = 0
            for trial in range(len(gains)):
                best = trial if gains[trial] > gains[best] else best
            if attempt:
                fresh_gain = gains[best]
            elif gains[best] > 1e-9 * fresh_gain:
                break
            else:
                gains[:] = 0.0
                for row in range(len(costs)):
                    _add_gains(gains, trial_costs, row, costs[row], weights[row])
        if not gains[best] > 0:
            return count
        picks[count] = best
        for row in range(len(costs)):
            if trial_costs[row, best] < costs[row]:
                if count + 1 < len(picks):
                    _add_gains(gains, trial_costs, row, costs[row], -weights[row])
                    _add_gains(gains, trial_costs, row, trial_costs[row, best], weights[row])
                costs[row] = trial_costs[row, best]
    return len(picks)

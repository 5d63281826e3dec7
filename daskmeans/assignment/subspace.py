"""The choice of the subspaces in which the pruned search bounds distances. It affects time, never a result."""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from daskmeans.kernels.projection import BASIS_LENGTH, GRID_LANES, HEAD_LENGTH, HEAD_LIMIT, Projection

PROBE_ROW_COUNT = 96  # A few rows in a hundred cause most of the distances, so fewer would overlook them.
UNLIMITED = 2**31 - 1
_MAX_SAMPLED_CENTERS = 1024  # More centers improve the components by less than they cost.
_POWER_ITERATIONS = 2  # A third changes the count of distances by a few percent.
_HEAD_SIZES = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_UNCLIPPED_FRACTION = 0.8  # of the heads; the others are shortened, which weakens their bounds slightly
_CLIPPING_DEVIATIONS = 2.5  # Clipping fewer coordinates would waste precision, and more would weaken the bounds.
_ROUNDING_ERROR = 0.67  # of two heads, per square root of their size: 2 / sqrt(12), and more for the worst center
_LIMIT_EXCESS = 2  # The first limit is not the final one, and admits about this many times the centers.
_FIRST_CANDIDATES = 8  # per nearest center, roughly
_MIN_SAVING = 0.85  # The estimates err by about the rest, so a search that is no faster than this keeps the filter.
_MAX_SIZE_RATIO = 0.8  # A head that alone takes this much of the best time so far is the last that could help.
_MIN_STEP = 1e-6  # of the largest offset; it applies where all rows and centers coincide


class Stage(NamedTuple):
    """One head size, with its scales in the data's units. Rows that exceed its `allowance` go on to the next stage."""

    projection: Projection
    allowance: int

    def scale_to_grid(self, unit: float) -> Projection:
        head_unit, tail_offset = self.projection.head_unit / unit, self.projection.tail_offset * unit
        return self.projection._replace(head_unit=head_unit, tail_offset=tail_offset)


@dataclass(frozen=True, eq=False)
class Plan:
    """No stage means that the filter is faster. `cycles` is the expected time per row."""

    origin: np.ndarray
    stages: tuple[Stage, ...]
    cycles: float


class CostModel(NamedTuple):
    """Times per row, in cycles of a core that multiplies 32 pairs of int16 or 64 pairs of bytes per cycle."""

    n_clusters: int
    feature_count: int

    def estimate_heads(self, head_size: int) -> float:
        row_cycles = 400 + self.feature_count * (1.2 + head_size / 30) + 2 * head_size
        return row_cycles + self.n_clusters * (0.16 + head_size / 58)

    def estimate_distance(self) -> float:
        return 12 + self.feature_count / 8

    def estimate_filter(self) -> float:
        return 50 + self.n_clusters * (0.45 + self.feature_count / 30)

    def estimate_planning(self) -> float:
        """Return the time of ``plan_search`` in all."""
        component_count = _count_components(*self)
        products = (2 * _POWER_ITERATIONS + 2) * min(self.n_clusters, _MAX_SAMPLED_CENTERS) + 30 * component_count
        return 1e7 + self.feature_count * (products * component_count + PROBE_ROW_COUNT * self.n_clusters) / 10


def _count_components(n_clusters: int, feature_count: int) -> int:
    """Return the components worth considering. With more than about half of the features, heads save too little."""
    return min(max(feature_count // 2, 32), feature_count, n_clusters, _HEAD_SIZES[-1])


def _find_components(offsets: np.ndarray, count: int) -> np.ndarray:
    """Return orthonormal columns, each prefix of which nearly spans as many leading principal components."""
    basis = np.random.default_rng(0).standard_normal((offsets.shape[1], count), np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis = offsets.T @ (offsets @ basis)
    return np.linalg.qr(basis)[0]


def _measure_lengths(offsets: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", offsets, offsets))


def _compute_squares(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.square(_measure_lengths(first))[:, None] + np.square(_measure_lengths(second)) - 2 * first @ second.T


def _build_heads(projected: np.ndarray, lengths: np.ndarray, size: int) -> np.ndarray:
    leading = projected[:, : size - 1]
    return np.column_stack([leading, np.sqrt(np.maximum(lengths**2 - _measure_lengths(leading) ** 2, 0))])


def _pack_basis(components: np.ndarray, head_size: int) -> tuple[np.ndarray, float]:
    """Return ``Projection.basis`` and its unit. A rotation gives all coordinates of a head a similar range."""
    feature_count, count = components.shape
    rotation = np.cos(np.outer(np.arange(count) + 0.5, np.arange(count) + 0.5) * (np.pi / count))  # the DCT-IV
    rounded = np.rint(components @ (rotation * (BASIS_LENGTH * math.sqrt(2 / count))))
    basis = np.zeros([-(-size // GRID_LANES) * GRID_LANES for size in (feature_count, head_size)], np.int16)
    basis[:feature_count, :count] = rounded
    # The Frobenius norm bounds the spectral one, whatever the errors of the components.
    excess = np.linalg.norm(rounded.T @ rounded - BASIS_LENGTH**2 * np.eye(count))
    panels = basis.reshape(len(basis) // 2, 2, -1, GRID_LANES).transpose(2, 0, 3, 1)
    return np.ascontiguousarray(panels).reshape(-1).view(np.int32), 1 / math.sqrt(BASIS_LENGTH**2 + excess + 1)


class _Probe(NamedTuple):
    """What one head size does to the probe rows."""

    components: np.ndarray
    size: int
    head_unit: float
    tail_offset: float
    distance_counts: np.ndarray


def _measure_limits(rows: np.ndarray, centers: np.ndarray, origin: np.ndarray, unit: float, rank: int) -> np.ndarray:
    """Return the distance from each of the offsets `rows` to its nearest center of `rank`."""
    parts = np.array_split(centers, -(-len(centers) // _MAX_SAMPLED_CENTERS))
    squares = np.hstack([_compute_squares(rows, ((part - origin) * unit).astype(np.float32)) for part in parts])
    squares = np.partition(squares, rank, axis=1)[:, rank] if rank else squares.min(axis=1)
    return np.sqrt(np.maximum(squares, 0))


def _probe_heads(
    components: np.ndarray, heads: np.ndarray, limits: np.ndarray, n_clusters: int, nearest_count: int
) -> _Probe:
    """`heads` are those of the probe rows, whose search must cover `limits`, and then those of sampled centers."""
    size, tail_offset = heads.shape[1] + heads.shape[1] % 2, float(heads[:, -1].mean())
    heads[:, -1] -= tail_offset
    deviation = max(math.sqrt(np.square(heads).mean()), heads[:, -1].std())
    length = np.quantile(_measure_lengths(heads), _UNCLIPPED_FRACTION)
    step = float(max(length / HEAD_LENGTH, _CLIPPING_DEVIATIONS * deviation / HEAD_LIMIT, _MIN_STEP))
    squares = _compute_squares(heads[: len(limits)], heads[len(limits) :])
    fractions = (squares <= np.square(limits + _ROUNDING_ERROR * math.sqrt(size) * step)[:, None]).mean(axis=1)
    counts = np.minimum(_LIMIT_EXCESS * fractions, 1) * n_clusters + _FIRST_CANDIDATES * nearest_count
    return _Probe(components, size, 1 / step, tail_offset, counts)


def _estimate_cascade(probes: tuple[_Probe, ...], model: CostModel, has_filter: bool) -> tuple[float, list[int]]:
    """Return the mean time of a row, and the allowance of each stage: the distances that cost as much as going on."""
    cycles = np.full(len(probes[0].distance_counts), model.estimate_filter() if has_filter else np.inf)
    allowances: list[int] = []
    for probe in reversed(probes):
        allowances.insert(0, int(min(cycles.sum() / len(cycles) / model.estimate_distance(), UNLIMITED)))
        own_cycles = probe.distance_counts * model.estimate_distance()
        cycles = model.estimate_heads(probe.size) + np.where(probe.distance_counts > allowances[0], cycles, own_cycles)
    return float(cycles.sum() / len(cycles)), allowances


def plan_search(centers: np.ndarray, rows: np.ndarray, nearest_count: int) -> Plan:
    """Return the one or two stages in which a search for a few typical, valid `rows` takes the least time.

    The filter is the last resort for one nearest center. For several, the last stage finishes every row.
    """
    model, has_filter = CostModel(*centers.shape), nearest_count == 1
    sample = centers[np.linspace(0, len(centers) - 1, min(len(centers), _MAX_SAMPLED_CENTERS)).astype(int)]
    origin = sample.mean(axis=0)
    offsets = np.concatenate([rows, sample]) - origin
    unit = 1 / max(float(np.abs(offsets).max()), np.finfo(float).tiny)
    offsets = np.nan_to_num(offsets * unit).astype(np.float32)
    limits = _measure_limits(offsets[: len(rows)], centers, origin, unit, nearest_count - 1)
    components = _find_components(offsets[len(rows) :], _count_components(*model))
    projected, lengths, probes = offsets @ components, _measure_lengths(offsets), list[_Probe]()
    best_cycles = model.estimate_filter() if has_filter else math.inf
    for size in _HEAD_SIZES:
        heads = _build_heads(projected, lengths, size)
        probes.append(_probe_heads(components[:, : size - 1], heads, limits, len(centers), nearest_count))
        best_cycles = min(best_cycles, _estimate_cascade((probes[-1],), model, has_filter)[0])
        if size >= components.shape[1] or model.estimate_heads(size) > _MAX_SIZE_RATIO * best_cycles:
            break
    if model.estimate_heads(model.feature_count) < best_cycles:  # Without structure, bytes alone halve the work.
        heads, identity = np.pad(offsets, ((0, 0), (0, 1))), np.eye(model.feature_count)
        probes.append(_probe_heads(identity, heads, limits, len(centers), nearest_count))
    cascades = [*combinations(probes, 1), *combinations(probes, 2)]
    chosen = min(cascades, key=lambda each: _estimate_cascade(each, model, has_filter)[0])
    cycles, allowances = _estimate_cascade(chosen, model, has_filter)
    if has_filter and not cycles < _MIN_SAVING * model.estimate_filter():
        return Plan(origin, (), model.estimate_filter())
    stages = []
    for (components, size, head_unit, tail_offset, _), allowance in zip(chosen, allowances, strict=True):
        basis, basis_unit = _pack_basis(components, size)
        grid_width = -(-model.feature_count // GRID_LANES) * GRID_LANES
        stages.append(
            Stage(Projection(basis, basis_unit, grid_width, size, head_unit * unit, tail_offset / unit), allowance)
        )
    return Plan(origin, tuple(stages), cycles)

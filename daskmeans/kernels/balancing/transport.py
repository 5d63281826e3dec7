"""The transportation problem from rows to their candidate centers, by successive shortest paths between clusters.

An edge from one cluster to another stands for the cheapest move of a row between them, so a search never visits the
rows. Each edge keeps its moves in a pairing heap (Fredman et al. 1986). The offsets are the node potentials.
"""

import heapq
import math
from typing import Any, NamedTuple

import numpy as np

from daskmeans.kernels.compilation import inline, kernel

_widen_index: Any = np.int64  # Indices are stored as int32. One type for all of them compiles each function once.
_NONE = -1
_OUTGOING, _INCOMING = 0, 1

MOVE_DTYPE = np.dtype([("key", "f8"), ("origin", "i4"), ("destination", "i4"), ("child", "i4"), ("sibling", "i4")])
EDGE_DTYPE = np.dtype([("key", "f8"), ("root", "i8")])  # the cheapest move


class Flow(NamedTuple):
    """A problem and the state of its solution. An entry is ``row * candidate_count + slot``."""

    candidate_count: int
    labels: np.ndarray  # per entry
    scores: np.ndarray  # per entry
    counts: np.ndarray  # per entry: the copies of the row that this candidate holds
    max_margin: float  # Candidates further than this above the row's first are ignored.
    max_shift: float  # A cluster whose shift reaches this takes any size, so the solution can be infeasible.
    min_size: int
    max_size: int
    sizes: np.ndarray
    targets: np.ndarray  # the size that each cluster's price requires
    prices: np.ndarray  # Only a cluster at max_size may have a positive price + shift, and at min_size a negative one.
    shifts: np.ndarray  # the changes of the offsets since the scores were computed


class Graph(NamedTuple):
    """Preallocated storage. A move takes a row from its `origin` entry to its `destination` entry."""

    moves: np.ndarray
    edges: np.ndarray
    edge_clusters: np.ndarray  # (edge, direction): the cluster in whose list of that direction the edge is
    next_edges: np.ndarray  # (edge, direction)
    table: np.ndarray  # the edges, by a hash of their clusters; its length is a power of two
    first_edges: np.ndarray  # (cluster, direction)
    lengths: np.ndarray  # of the used parts of moves and edges


@inline
def _merge_heaps(moves: np.ndarray, first: int, second: int) -> int:
    if first == _NONE or second == _NONE:
        return max(first, second)
    if moves[second].key < moves[first].key:
        first, second = second, first
    moves[second].sibling, moves[first].child = moves[first].child, second
    return first


@inline
def _remove_root(moves: np.ndarray, root: int) -> int:
    child, stack, root = _widen_index(moves[root].child), _widen_index(_NONE), _widen_index(_NONE)
    while child != _NONE:
        other = _widen_index(moves[child].sibling)
        following = _NONE if other == _NONE else _widen_index(moves[other].sibling)
        pair = _merge_heaps(moves, child, other)
        moves[pair].sibling, stack, child = stack, pair, following
    while stack != _NONE:
        following = _widen_index(moves[stack].sibling)
        root, stack = _merge_heaps(moves, root, stack), following
    return root


@inline
def _get_edge(graph: Graph, source: int, target: int) -> int:
    """Return the edge between two clusters, which is created if it does not exist."""
    edges, mask = graph.edges, len(graph.table) - 1
    position = ((source * len(graph.first_edges) + target) * 0x2545F4914F6CDD1D) >> 32 & mask
    while graph.table[position] != _NONE:
        edge = _widen_index(graph.table[position])
        if graph.edge_clusters[edge, _OUTGOING] == source and graph.edge_clusters[edge, _INCOMING] == target:
            return edge
        position = (position + 1) & mask
    edge = graph.lengths[1]
    graph.table[position] = edge
    graph.lengths[1] += 1
    edges[edge].key, edges[edge].root = math.inf, _NONE
    for direction in range(2):
        cluster = source if direction == _OUTGOING else target
        graph.edge_clusters[edge, direction] = cluster
        graph.next_edges[edge, direction] = graph.first_edges[cluster, direction]
        graph.first_edges[cluster, direction] = edge
    return edge


@inline
def _update_edges(flow: Flow, graph: Graph, first: int, origin: int) -> None:
    """Add the moves from the entry `origin` of the row that starts at `first`, or remove them if it is empty."""
    moves = graph.moves
    for destination in range(first, first + flow.candidate_count):
        if destination == origin or flow.scores[destination] - flow.scores[first] > flow.max_margin:
            continue
        edge = graph.edges[_get_edge(graph, _widen_index(flow.labels[origin]), _widen_index(flow.labels[destination]))]
        root = _widen_index(edge.root)
        if flow.counts[origin]:
            move = moves[graph.lengths[0]]
            move.key, move.child = flow.scores[destination] - flow.scores[origin], _NONE
            move.origin, move.destination = origin, destination
            root = _merge_heaps(moves, root, graph.lengths[0])
            graph.lengths[0] += 1
        while root != _NONE and not flow.counts[moves[root].origin]:  # Only the root has to be valid.
            root = _remove_root(moves, root)
        edge.root, edge.key = root, math.inf if root == _NONE else moves[root].key


@inline
def _count_spare_rows(flow: Flow, cluster: int, sign: int) -> int:
    """Return by how many rows the bounds let the cluster's target grow or, if `sign` is negative, shrink."""
    return flow.max_size - flow.targets[cluster] if sign > 0 else flow.targets[cluster] - flow.min_size


@inline
def _move_rows(flow: Flow, graph: Graph, path: np.ndarray, length: int, amount: int) -> None:
    """Make the first `length` moves of `path`, each with `amount` copies of its row."""
    for step in range(length):
        origin, destination = (
            _widen_index(graph.moves[path[step]].origin),
            _widen_index(graph.moves[path[step]].destination),
        )
        first = origin - origin % flow.candidate_count
        flow.counts[origin] -= amount
        flow.counts[destination] += amount
        flow.sizes[flow.labels[origin]] -= amount
        flow.sizes[flow.labels[destination]] += amount
        for entry in (origin, destination):
            if flow.counts[entry] == (0 if entry == origin else amount):
                _update_edges(flow, graph, first, entry)


@kernel
def route_rows(flow: Flow, graph: Graph) -> bool:
    """Move rows at the least total score until each cluster has its target size, or no candidate can reduce the gap.

    Updates `counts`, `sizes`, `targets` and `shifts`. The `graph` must be empty. Returns false if its storage ran out;
    a call with an empty graph then continues.
    """
    n_clusters, edges, shifts = len(flow.sizes), graph.edges, flow.shifts
    for first in range(0, len(flow.counts), flow.candidate_count):
        for entry in range(first, first + flow.candidate_count):
            if flow.counts[entry]:
                _update_edges(flow, graph, first, entry)
    distances, parent_edges = np.empty(n_clusters), np.empty(n_clusters, np.int64)
    search_numbers, scanned = np.zeros(n_clusters, np.int64), np.empty(n_clusters, np.int64)
    path, queue, search_number = np.empty(n_clusters, np.int64), [(0.0, 0)], 0
    for start in range(n_clusters):
        while flow.sizes[start] != flow.targets[start]:
            excess = flow.sizes[start] - flow.targets[start]
            if graph.lengths[0] + n_clusters * flow.candidate_count > len(graph.moves):
                return False
            # Dijkstra's search: along the edges if the cluster has too many rows, and otherwise against them.
            sign, direction = (1, _OUTGOING) if excess > 0 else (-1, _INCOMING)
            end, length, room, scanned_count, changes_target = _NONE, math.inf, 0, 0, False
            search_number += 1
            distances[start], search_numbers[start] = 0.0, search_number
            queue.clear()
            queue.append((0.0, _widen_index(start)))
            while len(queue) and queue[0][0] < length:
                distance, cluster = heapq.heappop(queue)
                if distance > distances[cluster]:
                    continue
                scanned[scanned_count], scanned_count = cluster, scanned_count + 1
                total = distance + max(flow.max_shift - sign * shifts[cluster], 0.0)
                if total < length:
                    end, length, room, changes_target = cluster, total, abs(excess), True
                if _count_spare_rows(flow, cluster, sign) > 0:
                    total = distance + max(-sign * (flow.prices[cluster] + shifts[cluster]), 0.0)
                    if total < length:
                        end, length, room, changes_target = cluster, total, _count_spare_rows(flow, cluster, sign), True
                edge = _widen_index(graph.first_edges[cluster, direction])
                while edge != _NONE and distance < length:
                    other = _widen_index(graph.edge_clusters[edge, 1 - direction])
                    total = distance + max(edges[edge].key + sign * (shifts[other] - shifts[cluster]), 0.0)
                    if total < length and (search_numbers[other] != search_number or total < distances[other]):
                        distances[other], parent_edges[other], search_numbers[other] = total, edge, search_number
                        demand = sign * (flow.targets[other] - flow.sizes[other])
                        if demand > 0:
                            end, length, room, changes_target = other, total, demand, False
                        else:
                            heapq.heappush(queue, (total, other))
                    edge = _widen_index(graph.next_edges[edge, direction])
            if end == _NONE:
                break
            for position in range(scanned_count):
                shifts[scanned[position]] += sign * max(length - distances[scanned[position]], 0.0)
            amount, cluster, step_count = min(abs(excess), room), end, 0
            while cluster != start:
                path[step_count] = edges[parent_edges[cluster]].root
                amount = min(amount, flow.counts[graph.moves[path[step_count]].origin])
                cluster, step_count = (
                    _widen_index(graph.edge_clusters[parent_edges[cluster], direction]),
                    step_count + 1,
                )
            _move_rows(flow, graph, path, step_count, amount)
            flow.targets[end] += sign * amount * changes_target
    return True

from daskmeans.algorithms.lloyd import run_lloyd
from daskmeans.algorithms.seeding import choose_initial_centers


def run_auto(points, init, n_clusters, max_iter, tol, seed, checkpoint, observe):
    return run_lloyd(points, choose_initial_centers(points, init, n_clusters, seed), max_iter, tol, checkpoint, observe)

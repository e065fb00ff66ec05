"""The ground truth: what each rank of a run really computed."""

import numpy as np


def save_results(folder, rank, results):
    """Each result is a pair: places in the flattened whole, and this rank's values there."""
    flat = {name: [np.asarray(part, np.float64).ravel() for part in pair] for name, pair in results.items()}
    np.savez(folder / f"results{rank}.npz", **flat)


def true_error(target, golden):
    """The largest relative error of a loss, an update or the logits, on any rank. msprobe has no part in it."""
    errors = []
    for ours, theirs in ((_results(target), _results(golden)), (_results(golden), _results(target))):
        for name in ours.keys() & theirs.keys():
            other_places, other_values = np.concatenate(theirs[name], axis=1)
            for places, values in ours[name]:
                _, here, there = np.intersect1d(places, other_places, return_indices=True)
                if len(here):
                    scale = max(np.linalg.norm(values[here]), np.linalg.norm(other_values[there]), 1e-4)
                    errors.append(np.linalg.norm(values[here] - other_values[there]) / scale)
    return max(errors)


def _results(folder):
    pieces = {}
    for file in folder.glob("results*.npz"):
        for name, pair in np.load(file).items():
            pieces.setdefault(name, []).append(pair)
    return pieces

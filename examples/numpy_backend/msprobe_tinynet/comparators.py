"""A rule of our own: a classifier has to make the same choices in both runs, however small the error."""

from msprobe_core.compare.comparators import Objection


class SameChoice:
    def objections(self, pair):
        if pair.target.op != "Classifier":
            return []
        scores = [both for both in pair.tensors if both[0].section == "output" and both[0].shape == both[1].shape]
        saved = [pair.load(*both) for both in scores if all("data_name" in leaf.entry for leaf in both)]
        changed = sum(int((ours.argmax(-1) != theirs.argmax(-1)).sum()) for ours, theirs in saved)
        return [Objection(f"it chooses another class for {changed} of its rows")] if changed else []

from types import SimpleNamespace

from msprobe_core.report.causes import by_reason


def test_causes_that_differ_only_in_a_count_of_elements_are_one_reason():
    messages = {"q": "1,204 of its weights overflow", "up": "37 of its weights overflow", "k": "it lacks its bias"}
    causes = [SimpleNamespace(phase="forward", module=name, message=text, source="") for name, text in messages.items()]
    assert [[cause.module for cause in group] for group in by_reason(causes)] == [["q", "up"], ["k"]]

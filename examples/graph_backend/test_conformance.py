from tinygraph import Graph, Node

from msprobe_core.testing import RunnerConformance


class TestTinygraph(RunnerConformance):
    framework = "tinygraph"

    def model(self, first, second):
        return Graph([
            Node("first", "Project", "x", {"weight": first}),
            Node("act", "Tanh", "first", {}),
            Node("second", "Project", "act", {"weight": second}),
        ])  # fmt: skip

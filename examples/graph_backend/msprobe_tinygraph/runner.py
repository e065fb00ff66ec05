import tinygraph

from msprobe_core.experiment.runner import Runner
from msprobe_core.record.patching import patched


class GraphRunner(Runner):
    framework = "tinygraph"

    def __init__(self, graph):
        self.graph = graph

    def run(self, inputs, replacements, dump):
        (x,) = inputs
        fed = {output.path: array for output, array in replacements.items()}
        values = self.graph.values({"x": x, **fed})
        for node in self.graph.nodes:
            dump.add_call(node.name, node.op, values[node.input], values[node.name], node.weights, node.source)
        y = values[self.graph.nodes[-1].name]
        dump.add_call("", "Graph", x, y)
        return y


def watch(steps):
    def call(original, graph, x):
        with steps.step() as dump:
            if dump is not None:
                GraphRunner(graph).run((x,), {}, dump)
            return original(graph, x)

    return patched(tinygraph.Graph, "__call__", call)

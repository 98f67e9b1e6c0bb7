"""Training with everything but the compiler's code generation, which takes most of its time."""

import torch

import runs
from flowlm.compilation import compiled


def train(output, cache, *overrides):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with compiled(False, backend):
        runs.train(output, cache, "train.compile=true", *overrides)
    assert any("scaled_dot_product_attention" in graph.code for graph in graphs)

"""A check for races between kernels that overlap."""

import torch


def assert_chain_repeats(layer, start):
    """A graph of many layers, one feeding the next, always gives the bits of the same layers run one at a time."""

    def chain(pause):
        x = start
        for _ in range(16):
            x = layer(x)
            pause()
        return x

    wanted, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(int)
    for _ in range(20):
        graph.replay()
        assert torch.equal(result, wanted) and wanted.isfinite().all()

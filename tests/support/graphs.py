"""Capturing a step in a CUDA graph."""

import torch


def captured(step):
    """A graph of the step, and the tensors that it returns."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    torch.cuda.current_stream().wait_stream(stream)
    return graph, results

"""Block-sparse attention built from a product, a softmax and a product, beside the fused call.

The composed form holds the weights of the present blocks, to look at or change. The fused one holds none.
"""

import torch

from foveal import sparse


def composed(query, key, value, layout):
    scores = sparse.matmul(query, key.mT, at=layout) * query.shape[-1] ** -0.5
    return scores.softmax() @ value


def local_and_global(blocks, device):
    """Each block of queries sees its neighbours and the first block of keys."""
    numbers = torch.arange(blocks, device=device)
    return sparse.Layout(((numbers[:, None] - numbers).abs() <= 1) | (numbers == 0))


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = [torch.randn(2, 4, 1024, 48, device=device, requires_grad=True) for _ in range(3)]  # Heads first.
    layout = local_and_global(1024 // 64, device)
    results = []
    for attend in composed, sparse.attention:
        out = attend(*inputs, layout)
        results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
    difference = max((first - second).abs().max().item() for first, second in zip(*results, strict=True))
    print(f"{layout.density:.0%} of the blocks; outputs and gradients differ by at most {difference:.1e}")
    return difference


if __name__ == "__main__":
    main()

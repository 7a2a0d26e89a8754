"""Train a small neighborhood-attention classifier on scikit-learn's 8×8 digits.

    python examples/digits.py [--morphological softmax]

Every pixel is a token. As in the Neighborhood Attention Transformer, blocks have a relative bias in place of a position
embedding, and the map shrinks between them. With `--morphological` they have that attention, over the same windows.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import foveal


class Block(nn.Module):
    def __init__(self, dim: int, num_heads: int, pattern: foveal.Neighborhood, aggregate: str | None) -> None:
        super().__init__()
        if aggregate is None:
            attention = foveal.nn.Attention(dim, num_heads, pattern, relative_bias=True)
        else:
            attention = foveal.nn.MorphologicalAttention(dim, num_heads, 8, pattern, aggregate=aggregate)
        self.attention = nn.Sequential(nn.LayerNorm(dim), attention)
        self.mlp = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.mlp(x)


class Classifier(nn.Module):
    def __init__(self, aggregate: str | None, dim: int = 32, num_heads: int = 4) -> None:
        super().__init__()
        self.embed = nn.Linear(1, dim)
        self.fine = Block(dim, num_heads, foveal.Neighborhood((3, 3)), aggregate)
        self.shrink = nn.Linear(4 * dim, dim)
        self.coarse = Block(dim, num_heads, foveal.Neighborhood((3, 3)), aggregate)
        self.head = nn.Sequential(nn.LayerNorm(dim), nn.Flatten(), nn.Linear(4 * 4 * dim, 10))

    def forward(self, images: Tensor) -> Tensor:
        x = self.fine(self.embed(images[..., None]))  # [batch, 8, 8, dim]
        patches = x.unfold(1, 2, 2).unfold(2, 2, 2).flatten(-3)  # [batch, 4, 4, 4 * dim]
        return self.head(self.coarse(self.shrink(patches)))


def load(device: str) -> list[Tensor]:
    """Training images, held-out images, and the labels of each."""
    digits = load_digits()
    images = (digits.images / 8 - 1).astype("float32")
    parts = train_test_split(images, digits.target, test_size=0.25, stratify=digits.target, random_state=0)
    return [torch.as_tensor(part, device=device) for part in parts]


def train(epochs: int, seed: int, device: str, aggregate: str | None) -> float:
    """Returns the accuracy on the held-out images."""
    torch.manual_seed(seed)
    images, held_out, labels, held_out_labels = load(device)
    model, batch_size = Classifier(aggregate).to(device), 32
    optimizer = torch.optim.AdamW(model.parameters())
    steps = epochs * -(-len(images) // batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=5e-3, total_steps=steps)
    for epoch in range(1, epochs + 1):
        for batch in torch.randperm(len(images), device=device).split(batch_size):
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch], label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            accuracy = (model(held_out).argmax(-1) == held_out_labels).float().mean().item()
        print(f"epoch {epoch}: {accuracy:.1%} of {len(held_out)} held-out images")
    return accuracy


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--morphological", choices=["softmax", "dilation", "erosion"])
    options = parser.parse_args(arguments)
    if options.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {options.epochs}")
    return train(options.epochs, options.seed, options.device, options.morphological)


if __name__ == "__main__":
    main()

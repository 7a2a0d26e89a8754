"""Where the checkout and its stored vectors are."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STORED = ROOT / "tests" / "vectors"

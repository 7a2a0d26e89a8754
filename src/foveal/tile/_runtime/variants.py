"""A kernel's generated variants, and the candidates that suit a launch."""

from __future__ import annotations

from typing import NamedTuple

from .._lowering.functions import KernelError
from .._program import Program, Values, Variant
from .._source.writer import write
from .arguments import Arguments
from .candidates import Candidate
from .loading import Loaded, load


class Fit(NamedTuple):
    candidate: Candidate
    values: Values
    programs: int


class Variants:
    def __init__(self, program: Program, candidates: list[Candidate]) -> None:
        self.program, self.candidates = program, candidates
        self._loaded: dict[Variant, Loaded] = {}
        self.general = self.latest = self[Variant(is_wide=False, is_long=False)]

    def __getitem__(self, variant: Variant) -> Loaded:
        if variant not in self._loaded:
            self._loaded[variant] = load(write(self.program, variant))
        return self._loaded[variant]

    def fit(self, candidate: Candidate, arguments: Arguments) -> Fit:
        """Raises if the arrangement makes no sense with these sizes."""
        program = self.program
        values = program.complete(arguments.values | dict(candidate.metas))
        outputs = [arguments.slots[at] for at in program.written]
        if outputs and not any(output.numel() for output in outputs) and program.broken_need(values, arguments.idle):
            return Fit(candidate, values, 0)  # Such as a tile as long as an empty row.
        return Fit(candidate, values, program.count(values, arguments.idle))

    def fits(self, arguments: Arguments) -> list[Fit]:
        """The least odd first."""
        found, errors = [], []
        for candidate in self.candidates:
            try:
                found.append(self.fit(candidate, arguments))
            except KernelError as error:
                errors.append(error)
        if not found:
            raise errors[0]
        return sorted(found, key=lambda fit: fit.candidate.oddity)

"""The configs of `build`: which selectors choose each, and which of them compete in tuning."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ... import _export as export
from .. import _front as front
from .._names import checked
from .design import Design, designs_of, dtype_name

_COMPILATION_KEYS = "num_warps", "num_stages", "max_num_configs"

Selection = tuple[int, ...]


class Config(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    compilation: dict[str, Any]
    values: dict[str, Any]
    """Of all the parameters of `premake`."""


class Choice(NamedTuple):
    """One way to serve a selection."""

    design: Design
    settings: tuple[str, ...]
    """The values of `Configs.tuned`, as text."""


class Configs:
    def __init__(self, premake: Callable[..., Any], configs: Iterable[Any], meta_parameters: Iterable[str] | None):
        if not callable(premake):
            raise TypeError(f"premake must be a function, got {type(premake).__name__}")
        if not isinstance(configs, Iterable):
            raise TypeError(f"configs must be an iterable of (args, kwargs, compilation_configs), got {configs!r}")
        if isinstance(meta_parameters, str) or not isinstance(meta_parameters, Iterable | None):
            raise TypeError(f"meta_parameters must be a sequence of names, got {meta_parameters!r}")
        self._premake, self.is_tuned = premake, meta_parameters is not None
        given = [_config(premake, at, each) for at, each in enumerate(configs)]
        if not given:
            raise ValueError("configs must hold at least one config")
        names = list(dict.fromkeys(name for config in given for name in config.values))
        self._metas = list(dict.fromkeys(meta_parameters or ()))
        for name in self._metas:
            if name not in names:
                raise ValueError(f"meta_parameters must be among premake's ({', '.join(names)}), got {name!r}")
        self._names = [name for name in names if name not in self._metas]
        self._keys = [] if self.is_tuned else list(dict.fromkeys(key for each in given for key in each.compilation))
        self.selectors = (*self._names, *self._keys)
        self.tuned = (*self._metas, "num_warps", "num_stages")
        self._groups = self._grouped(given)

    def _selected(self, config: Config) -> list[Any]:
        values = *map(config.values.get, self._names), *map(config.compilation.get, self._keys)
        return [dtype_name(value) for value in values]

    def _grouped(self, configs: list[Config]) -> dict[Selection, list[Config]]:
        groups: dict[Selection, list[Config]] = {}
        for at, config in enumerate(configs):
            values = self._selected(config)
            selection = tuple(_encoded(at, *pair) for pair in zip(self.selectors, values, strict=True))
            group = groups.setdefault(selection, [])
            if group and (first := self._selected(group[0])) != values:
                raise ValueError(f"C cannot tell the configs {first} and {values} apart: both select by {selection}")
            if self.is_tuned or not group:
                group.append(config)
        return groups

    def choices(self, kernel_name: str | None) -> tuple[str, dict[Selection, list[Choice]]]:
        """Calls `premake`. The name defaults to that of the first application."""
        choices: dict[Selection, list[Choice]] = {selection: [] for selection in self._groups}
        for selection, group in self._groups.items():
            for config in group:
                made = self._premake(*config.args, **config.kwargs)
                if not isinstance(made, Sequence) or len(made) != 3:
                    raise TypeError(f"premake must return (arrangement, application, tensors), got {made!r}")
                arrangement, application, tensors = made[0], front.bound(made[1]), made[2]
                kernel_name = front.name_of(application, kernel_name)
                program = front.program_of(kernel_name, application, front.arrange(arrangement, tensors), arrangement)
                for design in designs_of(program, **config.compilation, is_tuned=self.is_tuned):
                    values = *map(config.values.get, self._metas), design.candidate.warps, design.candidate.stages
                    choices[selection].append(Choice(design, tuple(map(str, values))))
        first, *others = (choice.design for group in choices.values() for choice in group)
        for other in others:
            if len(other.parameters) != len(first.parameters):
                lists = " and ".join(f"({', '.join(each.parameters)})" for each in (first, other))
                raise other.program.origin.error(f"all configs must have as many parameters, got {lists}")
        assert kernel_name is not None
        return kernel_name, choices


def _config(premake: Callable[..., Any], at: int, given: Any) -> Config:
    match given:
        case [[*args], Mapping() as kwargs, Mapping() as compilation]:
            pass
        case _:
            raise TypeError(f"configs[{at}] must be (args, kwargs, compilation_configs), got {given!r}")
    for key in compilation:
        if key not in _COMPILATION_KEYS:
            raise ValueError(f"configs[{at}]: a compilation key must be among {_COMPILATION_KEYS}, got {key!r}")
    signature = inspect.signature(premake)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"configs[{at}] does not suit premake{signature}: {error}") from None
    bound.apply_defaults()
    values: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        match signature.parameters[name].kind:
            case inspect.Parameter.VAR_POSITIONAL:
                values |= {f"{name}_{number}": each for number, each in enumerate(value)}
            case inspect.Parameter.VAR_KEYWORD:
                values |= {checked("a keyword of premake", key): each for key, each in value.items()}
            case _:
                values[name] = value
    return Config(tuple(args), dict(kwargs), dict(compilation), values)


def _encoded(at: int, name: str, value: Any) -> int:
    try:
        return export.encode_selector(value)
    except (TypeError, ValueError) as error:
        advice = "; to tune several, give meta_parameters" * (name in _COMPILATION_KEYS)
        raise type(error)(f"configs[{at}], {name}: {error}{advice}") from None

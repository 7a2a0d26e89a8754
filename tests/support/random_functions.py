"""Random functions of one pair, as Python source, with the tensors that they capture."""

import torch

SIZES = 2, 3, 8, 16
"""Batch entries, heads, queries and keys."""

# By the kind of the result. Each {f}, {n} and {c} is a float, an integer and a condition, and {k} a small constant.
_FORMS = {
    "f": """
        {f} + {f}; {f} - {n}; {f} * {f}; {f} * {c}; {k} / 3 - {f}; {n} / ({n} | 1); {f} / (1.5 + {f} ** 2); -{f}
        abs({f}); torch.tanh({f}); {f}.sigmoid(); {f}.clamp(-4, 3).exp(); torch.exp2({n} % 5); torch.log1p({f}.abs())
        {f}.erf(); ({f}.abs() + 0.5).log(); ({f}.square() + 1).sqrt(); ({f}.square() + 1).rsqrt()
        {f}.clamp(-9, 9).cos(); {f}.atan(); torch.atan2({f}, {f}.abs() + 1); {f}.clamp(max=2).expm1()
        ({f}.abs() + 0.5) ** {f}.tanh(); 1.5 ** ({n} % 3); torch.where({c}, {f}, {f}); torch.where({c}, {f}, {k})
        torch.maximum({f}, {f}); {f}.clamp(min={k} / 2 + 0.01); F.gelu({f}); F.silu({f}); F.softplus({f}); F.relu({f})
        F.leaky_relu({f}); F.logsigmoid({f}); {f}.detach(); {f}.masked_fill({c}, 2.5); torch.lerp({f}, {f}, 0.25)
        {f}.double().mul(3).float(); {n}.float().sign(); ({n} * 0.75) // 2; ({n} * 0.75) % -2
        torch.fmod({n} * 0.75, 2); ({n} * 0.5).round(); ({n} * 0.25).ceil(); table[h, ({n} % 5).long()]
        table[({n} % 3).long() - 3][-2]; rows[({n} % 8).long(), 1]; rows[i] @ rows[j // 2]
        (rows[i] - rows[({n} % 8).long()]).norm(); (rows[i][1:] * {f}).sum(); rows[j % 8].mean(); rows[i].amax()
        torch.stack([{f}, {f}]).softmax(0)[0]; single; (rows[i] * {f})[h]
    """,
    "n": """
        {n} + {n}; {n} - {n}; {n} * {k}; {n} * {n}; {n} + {c}; {k} - {n}; -{n}; ~{n}; abs({n}); {n}.sign(); {n} // {k}
        {n} % {k}; {n} // ({n} | 1); {n} % ({n} | 1); {n} // 4; {n} % 8; torch.fmod({n}, {k})
        torch.div({n}, {k}, rounding_mode='trunc'); {n} & {n}; {n} | {k}; {n} ^ {n}; {n} << 2; {n} >> 1
        {k} << ({n} % 70); {n} >> ({n} % 70 - 2); {n} ** 2; 3 ** ({n} % 6); ({n} * 2**40 + j) % 1009
        ({n} * 2**29).int() // 2**27; ({n} * 50).to(torch.int8) + 100; {n}.to(torch.uint8) - 3; {n}.short()
        {n}.clamp(-2, {k} % 9); torch.minimum({n}, {n}); torch.where({c}, {n}, {k}); {c}.long(); ({n} * 0.75).long()
        ids[b, ({n} % 16).long()]; ids[b][ids[0, j]]; small[({n} % 16).long()]; ids[:, j].sum()
        torch.stack([{n}, {n}, {n}])[h]; i.new_full((), {k})
    """,
    "c": """
        {n} < {n}; {n} >= {k}; {n} == {n}; {n} != {k}; {n} <= 2.5; s > 0.5; {n}.bool(); {c} & {c}; {c} | {c}
        {c} ^ {c}; ~{c}; {c} == {c}; {c} + {c}; {c} > {c}; torch.logical_and({n}, {c}); torch.logical_not({n})
        flags[({n} % 16).long()]; (ids[:, j] > {n}).any(); torch.isin({n}, ids[0]); torch.where({c}, {c}, False)
    """,
}
_LEAVES = {
    "f": ["s", "s", "table[h, 0]", "rows[i, 2]"],
    "n": ["b", "h", "i", "j", "i", "j"],
    "c": ["i > j", "flags[j]"],
}
_CHOICES = {
    kind: [each.strip() for line in text.split("\n") for each in line.split(";")] for kind, text in _FORMS.items()
}


def random_source(random, kind="f", depth=3):
    """An expression of `s`, `b`, `h`, `i`, `j` and the `captured` tensors."""
    if kind == "k":
        return f"({random.choice([-7, -4, -3, -1, 1, 2, 3, 5, 16])})"
    text = random.choice(_LEAVES[kind] if depth == 0 else list(filter(None, _CHOICES[kind])))
    first, *others = text.split("{")
    return f"({first}{''.join(random_source(random, each[0], depth - 1) + each[2:] for each in others)})"


def captured(device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        "table": torch.randn(3, 5, generator=generator, dtype=dtype),
        "rows": torch.randn(3, 8, generator=generator, dtype=dtype).T,
        "single": torch.randn((), generator=generator, dtype=dtype),
        "ids": torch.randint(-9, 16, (2, 16), generator=generator),
        "small": torch.randint(-128, 128, (32,), generator=generator, dtype=torch.int8)[::2],
        "flags": torch.rand(16, generator=generator) < 0.5,
    }
    return {name: each.to(device).requires_grad_(each.is_floating_point()) for name, each in tensors.items()}


def function_of(source, tensors):
    return eval(f"lambda s, b, h, i, j: {source}", {"torch": torch, "F": torch.nn.functional, **tensors})

"""The dense reference and the one comparison routine. Nothing here shares code with foveal's patterns or planner."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

import foveal


def _neighbors(length, size, stride, dilation, causal):
    """The neighborhood rule on one axis, one query at a time."""
    visible = torch.zeros(length, length, dtype=torch.bool)
    for i in range(length):
        members = list(range(i % dilation, length, dilation))
        place = members.index(i)
        group = place - place % stride
        if causal:
            last = min(group + stride - 1, len(members) - 1)
            seen = members[max(last - size + 1, 0) : place + 1]
        else:
            centre = min(group + stride // 2, len(members) - 1)
            start = max(min(centre - size // 2, len(members) - size), 0)
            seen = members[start : start + size]
        visible[i, seen] = True
    return visible


def _endless_offsets(place, size, stride, causal):
    """How far from a query the keys of its window lie on an endless axis, in steps of the dilation."""
    group = place - place % stride
    start = group + stride - size if causal else group + stride // 2 - size // 2
    return range(start - place, 1 if causal else start + size - place)


def _window(queries, keys, size, stride, dilation, causal, edge):
    """One axis of any neighborhood."""
    visible = _neighbors(keys, size, stride, dilation, causal) if edge == "shift" else torch.zeros(keys, keys).bool()
    for i in range(keys * (edge != "shift")):
        seen = [i + offset * dilation for offset in _endless_offsets(i // dilation, size, stride, causal)]
        visible[i, [j % keys for j in seen if edge == "wrap" or 0 <= j < keys]] = True
    return visible[[(2 * i + 1) * keys // (2 * queries) for i in range(queries)]]


def _per_axis(rank, *values):
    return [value if isinstance(value, tuple) else (value,) * rank for value in values]


def _same_window(queries, keys, size, shift):
    return (queries[:, None] - shift) // size == (keys - shift) // size


def joined(pattern, *kinds):
    """Those of these kinds among the patterns that the outermost `&` joins, or the pattern itself if it is one."""
    parts = pattern.parts if type(pattern).__name__ == "Intersection" else [pattern]
    return [part for part in parts if type(part).__name__ in kinds]


def _holds_data(pattern):
    if hasattr(pattern, "parts"):
        return any(map(_holds_data, pattern.parts))
    if type(pattern).__name__ == "OnGrid":
        return _holds_data(pattern.pattern)
    return type(pattern).__name__ in ("Packed", "Lengths", "Blocks", "Mask", "Predicate")


def _sequences(pattern, entry, rows, columns):
    """The queries and keys, as slices, of each sequence that the outermost `&` counts within. None if it sets none."""
    for part in joined(pattern, "Packed"):
        sides = part.query_offsets, part.query_offsets if part.key_offsets is None else part.key_offsets
        return list(zip(*(itertools.starmap(slice, itertools.pairwise(side.tolist())) for side in sides), strict=True))
    for part in joined(pattern, "Lengths"):
        row, column = (0 if each is None else int(each[entry]) for each in (part.query_starts, part.key_starts))
        end = rows if part.query_lengths is None else row + int(part.query_lengths[entry])
        return [(slice(row, end), slice(column, column + int(part.key_lengths[entry])))]
    return None


def _ahead(queries, keys, align):
    """`j - i` within one sequence."""
    rows, columns = queries.stop - queries.start, keys.stop - keys.start
    position = torch.arange(rows, dtype=torch.float64) + (columns - rows if align == "end" else 0)
    return torch.arange(columns) - position[:, None]


def _within_a_sequence(pattern, queries, keys):
    if type(pattern).__name__ == "Prefix":
        return torch.arange(keys.stop - keys.start) < pattern.n
    if type(pattern).__name__ == "Partition":
        (size,), (shift,) = _per_axis(1, pattern.size, pattern.shift)
        rows, columns = queries.stop - queries.start, keys.stop - keys.start
        places = torch.arange(rows) + (columns - rows if pattern.align == "end" else 0)
        return _same_window(places, torch.arange(columns), size, shift)
    left, right = (None, 0) if isinstance(pattern, foveal.Causal) else (pattern.left, pattern.right)
    ahead = _ahead(queries, keys, pattern.align)
    return (ahead >= (-math.inf if left is None else -float(left))) & (
        ahead <= float(math.inf if right is None else right)
    )


def _block_numbers(tokens, block_shape):
    """The block of each token."""
    if isinstance(block_shape, int):
        return [token // block_shape for token in range(math.prod(tokens))]
    places = itertools.product(*map(range, tokens))
    blocks = [tuple(at // size for at, size in zip(place, block_shape, strict=True)) for place in places]
    numbers = {block: number for number, block in enumerate(sorted(set(blocks)))}
    return [numbers[block] for block in blocks]


def _matrix(tensor, entry, head):
    """The last two axes of a tensor that broadcasts over the batch and the heads."""
    tensor = tensor[(None,) * (4 - tensor.ndim)]
    return tensor[0 if tensor.shape[0] == 1 else entry, 0 if tensor.shape[1] == 1 else head].cpu()


def _blocks(pattern, queries, keys, entry, head):
    rows = _block_numbers(queries, pattern.block_shape)
    columns = _block_numbers(keys, pattern.key_block_shape or pattern.block_shape)
    counts = len(set(rows)), len(set(columns))
    if pattern.layout is None:
        lists = _matrix(pattern.indices, entry, head).expand(counts[0], -1).tolist()
        layout = torch.tensor([[block in listed for block in range(counts[1])] for listed in lists], dtype=torch.bool)
        return layout.reshape(counts)[rows][:, columns]
    return _matrix(pattern.layout, entry, head).expand(counts)[rows][:, columns]


def _extents(pattern, entry, queries, keys):
    """The queries' and the keys' extents, if the outermost `&` has a `Lengths` with any."""
    for part in joined(pattern, "Lengths"):
        if part.key_lengths.ndim == 2:
            columns = part.key_lengths[entry].tolist()
            if part.query_lengths is None:
                return columns if tuple(queries) == tuple(keys) else list(queries), columns
            return part.query_lengths[entry].tolist(), columns
    return None


def _corner(shape, extents):
    """The numbers of the tokens within these extents."""
    return torch.arange(math.prod(shape)).view(shape)[tuple(map(slice, extents))].flatten()


def _within_extents(pattern, extents, queries, keys, *plane):
    """Windows apply to the image alone, and tensors and functions to the padded one."""

    def own(part):
        if hasattr(part, "parts"):
            join = torch.logical_or if type(part).__name__ == "Union" else torch.logical_and
            return functools.reduce(join, map(own, part.parts))
        if type(part).__name__ in ("Blocks", "Mask", "Predicate"):
            return visible_pairs(part, queries, keys, *plane)[rows][:, columns]
        return visible_pairs(None if type(part).__name__ == "Lengths" else part, *extents)

    rows, columns = map(_corner, (queries, keys), extents)
    visible = torch.zeros(math.prod(queries), math.prod(keys), dtype=torch.bool)
    if len(rows) and len(columns):
        visible[rows[:, None], columns] = own(pattern)
    return visible


def visible_pairs(pattern, queries, keys, entry=0, head=0, device="cpu", sequences=None):
    """The `[queries, keys]` mask of one batch entry and head, on the CPU, from the pattern's public attributes.

    A `Predicate` is called with indices on `device`. `sequences` are those of the nearest enclosing `&` that sets any.
    """
    rows, columns, kind = math.prod(queries), math.prod(keys), type(pattern).__name__
    if extents := _extents(pattern, entry, queries, keys):
        return _within_extents(pattern, extents, queries, keys, entry, head, device)
    own = _sequences(pattern, entry, rows, columns)
    sequences = sequences if own is None else own
    if pattern is None or kind == "Everything":
        return torch.ones(rows, columns, dtype=torch.bool)
    if kind == "OnGrid":
        visible, cells = torch.ones(rows, columns, dtype=torch.bool), math.prod(pattern.shape)
        grid = slice(pattern.start, pattern.start + cells)
        visible[grid, grid] = visible_pairs(pattern.pattern, pattern.shape, pattern.shape, entry, head, device)
        return visible
    if kind in ("Intersection", "Union"):
        parts = [visible_pairs(part, queries, keys, entry, head, device, sequences) for part in pattern.parts]
        return functools.reduce(torch.logical_or if kind == "Union" else torch.logical_and, parts)
    if kind == "Neighborhood":
        values = pattern.kernel_size, pattern.stride, pattern.dilation, pattern.causal, pattern.edge
        return functools.reduce(torch.kron, map(_window, queries, keys, *_per_axis(len(keys), *values)))
    if kind == "Partition" and len(keys) > 1:
        places = [torch.arange(length) for length in keys]
        per_axis = _per_axis(len(keys), pattern.size, pattern.shift)
        return functools.reduce(torch.kron, map(_same_window, places, places, *per_axis))
    if kind == "Blocks":
        return _blocks(pattern, queries, keys, entry, head)
    if kind == "Mask":
        return _matrix(pattern.visible, entry, head).expand(rows, columns)
    if kind == "Predicate":
        b, h = (torch.tensor(number, device=device) for number in (entry, head))
        i, j = torch.meshgrid(torch.arange(rows, device=device), torch.arange(columns, device=device), indexing="ij")
        return pattern.fn(b, h, i, j).cpu().expand(rows, columns)
    visible = torch.zeros(rows, columns, dtype=torch.bool)
    for sequence in [(slice(0, rows), slice(0, columns))] if sequences is None else sequences:
        visible[sequence] = True if kind in ("Packed", "Lengths") else _within_a_sequence(pattern, *sequence)
    return visible


_same_for_all = functools.lru_cache(maxsize=1)(visible_pairs)


def dense_mask(pattern, queries, keys, batch, heads, device="cpu"):
    """Broadcasts to `[batch, heads, queries, keys]`. Tensors may change in place, so what holds any is not cached."""
    if not _holds_data(pattern):
        return _same_for_all(pattern, queries, keys)[None, None].to(device)
    visible = torch.zeros(batch, heads, math.prod(queries), math.prod(keys), dtype=torch.bool)
    for entry, head in itertools.product(range(batch), range(heads)):
        visible[entry, head] = visible_pairs(pattern, queries, keys, entry, head, device)
    return visible.to(device)


def unpadded(pattern, query, key):
    """`[batch, queries]` and `[batch, keys]` bools: the tokens in a sequence of the outermost `Packed` or `Lengths`."""
    counts = [math.prod(tensor.shape[1:-2]) for tensor in (query, key)]
    if not joined(pattern, "Packed", "Lengths"):
        return [torch.ones(len(query), count, dtype=torch.bool, device=query.device) for count in counts]
    rows, columns = (torch.zeros(len(query), count, dtype=torch.bool) for count in counts)
    for entry in range(len(query)):
        shapes = query.shape[1:-2], key.shape[1:-2]
        extents = _extents(pattern, entry, *shapes)
        for queries, keys in [map(_corner, shapes, extents)] if extents else _sequences(pattern, entry, *counts):
            rows[entry, queries], columns[entry, keys] = True, True
    return rows.to(query.device), columns.to(query.device)


def _distances(pattern, batch, rows, columns, align):
    """`|i - j|` within each sequence, as integers that broadcast to `[batch, heads, queries, keys]`."""
    if not joined(pattern, "Packed", "Lengths"):
        return _ahead(slice(0, rows), slice(0, columns), align).abs().long()
    distances = torch.zeros(batch, 1, rows, columns, dtype=torch.long)
    for entry in range(batch):
        for queries, keys in _sequences(pattern, entry, rows, columns):
            distances[entry, 0, queries, keys] = _ahead(queries, keys, align).abs().long()
    return distances


def _table_bias(table, pattern, tokens):
    """`[heads, queries, keys]`. Pairs that are too far apart for the table get its edge; the pattern hides them."""
    defaults = {"stride": 1, "dilation": 1, "edge": "cut"}  # Of a partition.
    per_axis = _per_axis(len(tokens), *(getattr(pattern, name, value) for name, value in defaults.items()))
    coordinates, places = torch.unravel_index(torch.arange(math.prod(tokens), device=table.device), tuple(tokens)), []
    for at, length, size, stride, dilation, edge in zip(coordinates, tokens, table.shape[1:], *per_axis, strict=True):
        ahead = (at - at[:, None]) // dilation
        if edge == "wrap":
            firsts = [_endless_offsets(i // dilation, (size + 1) // 2, stride, False)[0] for i in at.tolist()]
            first = torch.tensor(firsts, device=table.device)[:, None]
            ahead = (ahead - first) % (length // dilation) + first
        places.append((ahead + size // 2).clamp(0, size - 1))
    return table[:, *places]


def dense_bias(bias, pattern, batch, queries, keys):
    """One part of a `bias` as a tensor that broadcasts to `[batch, heads, queries, keys]`, given the token shapes."""
    if isinstance(bias, foveal.RelativeBias) and (grids := joined(pattern, "OnGrid")):
        inner, shape, start = grids[0].pattern, grids[0].shape, grids[0].start
        rows, columns = (tokens[0] - start - math.prod(shape) for tokens in (queries, keys))
        return torch.nn.functional.pad(dense_bias(bias, inner, batch, shape, shape), (start, columns, start, rows))
    if isinstance(bias, foveal.RelativeBias):
        (neighborhood,) = joined(pattern, "Neighborhood", "Partition")
        return _table_bias(bias.table, neighborhood, queries)
    if isinstance(bias, foveal.Alibi):
        distances = _distances(pattern, batch, math.prod(queries), math.prod(keys), bias.align)
        return -bias.slopes[..., None, None] * distances.to(bias.slopes.device)
    return bias


def _parts(bias):
    return () if bias is None else bias if isinstance(bias, tuple) else (bias,)


def _narrowed(bias, dtype):
    """A finite bias stays finite."""
    limits = torch.finfo(dtype)
    if torch.finfo(bias.dtype).max > limits.max:
        bias = torch.where(bias.isinf(), bias, bias.clamp(limits.min, limits.max))
    return bias.to(dtype)


class ScoreMod(NamedTuple):
    """A `score_mod` with the tensors that it captures, so that `compare` can take their gradients."""

    function: Callable
    """Of the usual five arguments, and then the tensors."""
    tensors: tuple = ()

    def __call__(self, *pair):
        return self.function(*pair, *self.tensors)


def _modified(score_mod, logits, visible):
    """Map the function over the visible pairs. It gets scores in at least float32."""
    visible = visible.expand(logits.shape)
    if not visible.any():
        return logits
    scores = logits[visible].to(torch.promote_types(logits.dtype, torch.float32))
    results = torch.vmap(lambda score, *pair: score_mod(score, *pair) + torch.zeros_like(score))(
        scores, *visible.nonzero().unbind(1)
    )
    return logits.masked_scatter(visible, results.to(logits.dtype))


def dense_attention(
    query,
    key,
    value,
    pattern=None,
    scale=None,
    *,
    bias=None,
    softcap=None,
    sink=None,
    extra_key=None,
    extra_value=None,
    extra_mask=None,
    dropout_p=0.0,
    kept=None,
    only_max=False,
    score_mod=None,
):
    """Plain PyTorch in the query's dtype. Returns the output and lse, or with `only_max` the largest logits.

    Dropout needs `kept`, from `kept_pairs`.
    """
    tokens = query.shape[1:-2], key.shape[1:-2]
    visible = dense_mask(pattern, *tokens, len(query), query.shape[-2], query.device)
    q, k, v = (tensor.flatten(1, -3) for tensor in (query, key, value))
    rows, columns = unpadded(pattern, query, key)
    if joined(pattern, "Lengths"):  # Padding may hold NaN.
        q, k, v = (t.masked_fill(~real[..., None, None], 0) for t, real in ((q, rows), (k, columns), (v, columns)))
    if extra_key is not None:
        seen = extra_key.new_ones(extra_key.shape[:2], dtype=torch.bool) if extra_mask is None else extra_mask
        k, v = (
            torch.cat([own, extra.masked_fill(~seen[:, :, None, None], 0)], 1)
            for own, extra in ((k, extra_key), (v, extra_value))
        )
        sees_extra = (rows[:, None, :, None] & seen[:, None, None]).expand(-1, visible.shape[1], -1, -1)
        visible = torch.cat([visible.expand(len(q), -1, -1, -1), sees_extra], -1)
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    k, v = (tensor.repeat_interleave(q.shape[1] // max(tensor.shape[1], 1), 1) for tensor in (k, v))
    logits = q @ k.mT * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    keys = math.prod(tokens[1])
    for part in _parts(bias):
        biased = logits[..., :keys] + _narrowed(dense_bias(part, pattern, len(q), *tokens), q.dtype)
        logits = torch.cat([biased, logits[..., keys:]], -1)
    if score_mod is not None:
        logits = torch.cat([_modified(score_mod, logits[..., :keys], visible[..., :keys]), logits[..., keys:]], -1)
    logits = logits.masked_fill(~visible, -math.inf)
    if only_max:
        return torch.nn.functional.pad(logits, (0, 1), value=-math.inf).amax(-1).mT.reshape(query.shape[:-1])
    if sink is not None:
        logits = torch.cat([logits, _narrowed(sink, q.dtype)[:, None, None].expand(*q.shape[:3], 1)], -1)
    blind = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(blind, 0)
    weights = logits.softmax(-1).masked_fill(blind, 0)[..., : v.shape[2]]
    if dropout_p:
        weights = weights * kept * (1 / (1 - dropout_p) if dropout_p < 1 else 0)
    out = weights @ v
    lse = _logsumexp(logits.to(torch.promote_types(q.dtype, torch.float32))).masked_fill(blind[..., 0], -math.inf)
    return out.transpose(1, 2).reshape(*query.shape[:-1], v.shape[-1]), lse.transpose(1, 2).reshape(query.shape[:-1])


def _logsumexp(logits):
    """PyTorch's own takes its gradient from the rounded result, which is wrong under a huge bias."""
    if not logits.shape[-1]:
        return logits.logsumexp(-1)
    peak = logits.detach().amax(-1, keepdim=True)
    return (logits - peak).logsumexp(-1) + peak[..., 0]


def _generator_state(device):
    """A function that puts the device's generator back to where it is now."""
    if device.type == "cuda":
        return functools.partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
    return functools.partial(torch.set_rng_state, torch.get_rng_state())


def kept_pairs(batch, heads, queries, keys, dropout_p, device, *, backend="eager", dtype=torch.float32, dim=256):
    """The `[batch, heads, queries, keys]` bools that the next call's dropout keeps, `keys` counting extra tokens too.

    They are read off a call with zero queries and one-hot values, `dim` keys at a time. The generator stays put.
    """
    query, key = (torch.zeros(batch, n, heads, min(dim, 32), device=device, dtype=dtype) for n in (queries, keys))
    rewind, parts = _generator_state(query.device), [query.new_zeros(batch, queries, heads, 0, dtype=torch.bool)]
    for first in range(0, keys, dim):
        one_hot = torch.arange(keys, device=device)[:, None] == torch.arange(first, first + dim, device=device)
        value = one_hot.to(dtype)[None, :, None].expand(batch, -1, heads, -1)
        parts.append(foveal.attention(query, key, value, dropout_p=dropout_p, backend=backend) != 0)
        rewind()
    return torch.cat(parts, -1)[..., :keys].transpose(1, 2)


def differentiable(inputs, options):
    """A call's floating-point tensors, by the names of their gradients. A tuple's parts are `dbias`, `dbias1`, ..."""
    tensors = dict(zip(("dq", "dk", "dv"), inputs, strict=True))
    for n, part in enumerate(_parts(options.get("bias"))):
        tensors[f"dbias{n or ''}"] = getattr(part, "table", getattr(part, "slopes", part))
    for n, captured in enumerate(getattr(options.get("score_mod"), "tensors", ())):
        tensors |= {f"dcaptured{n}": captured} if captured.is_floating_point() else {}
    names = "sink", "extra_key", "extra_value"
    return tensors | {f"d{name}": options[name] for name in names if options.get(name) is not None}


def substituted(options, tensors):
    """The reverse: inputs and options that hold these tensors instead."""
    parts = []
    for n, part in enumerate(_parts(options.get("bias"))):
        tensor = tensors[f"dbias{n or ''}"]
        if isinstance(part, foveal.Alibi):
            parts.append(foveal.Alibi(tensor, part.align))
        else:
            parts.append(foveal.RelativeBias(tensor) if isinstance(part, foveal.RelativeBias) else tensor)
    options = {name: tensors.get(f"d{name}", option) for name, option in options.items()}
    if isinstance(mod := options.get("score_mod"), ScoreMod):
        options["score_mod"] = mod._replace(
            tensors=[tensors.get(f"dcaptured{n}", t) for n, t in enumerate(mod.tensors)]
        )
    if parts:
        options["bias"] = tuple(parts) if isinstance(options["bias"], tuple) or len(parts) > 1 else parts[0]
    return [tensors[name] for name in ("dq", "dk", "dv")], options


def _results(function, tensors, options, grads, wanted):
    leaves = {name: tensor.detach().requires_grad_(name in wanted) for name, tensor in tensors.items()}
    inputs, options = substituted(options, leaves)
    out, lse = function(*inputs, **options)
    results = {"out": out.detach(), "lse": lse.detach()}
    if wanted:
        pairs = [(o, grad.to(o.dtype)) for grad, o in zip(grads, (out, lse), strict=False) if o.requires_grad]
        outputs, incoming = zip(*pairs, strict=True)
        inputs, is_reference = [leaves[name] for name in wanted], getattr(function, "func", None) is dense_attention
        results |= zip(
            wanted, torch.autograd.grad(outputs, inputs, incoming, materialize_grads=is_reference), strict=True
        )
    return results


def _dense_results(function, tensors, options, grads, wanted):
    """One batch entry at a time where the logits are many, and neither options nor the pattern need splitting."""
    query = tensors["dq"]
    if options or _holds_data(function.keywords["pattern"]) or query[..., 0, :1].numel() < 2048 or len(query) > 8:
        return _results(function, tensors, options, grads, wanted)
    entries = zip(*(tensor.split(1) for tensor in (*tensors.values(), *grads)), strict=True)
    parts = [_results(function, dict(zip(tensors, entry, strict=False)), {}, entry[3:], wanted) for entry in entries]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def compare(
    inputs,
    pattern=None,
    *,
    backend=None,
    scale=None,
    grad=None,
    through_lse=False,
    backward=True,
    wanted=None,
    call=None,
    got=None,
    **options,
):
    """Hold foveal to twice plain PyTorch's error against float64, plus rounding. Returns foveal's results.

    Rounding is one unit in the last place of the dtype, and 16 of the dtype that sums are kept in, at the size of the
    largest result (at least 1, as results are sums of terms of that size). A gradient's dtype is here the coarser of
    its own and the query's, in which plain PyTorch would hold it.

    `options` are those that change scores, which `call` gets as keywords. `wanted` names the gradients to take, as
    `differentiable` does; left out, it is all of them. `got` holds results by those names, with `out` and `lse`, that
    were computed earlier, in place of a call.
    """
    query, key, value = inputs
    if grad is None:
        grad = torch.randn(*query.shape[:-1], value.shape[-1]).to(query)
    grads = [grad, torch.randn(query.shape[:-1]).to(query.device)][: backward * (1 + through_lse)]
    tensors = differentiable(inputs, options)
    wanted = list(tensors if wanted is None else wanted) if backward else []
    call = call or functools.partial(foveal.attention, pattern=pattern, scale=scale, return_lse=True, backend=backend)
    dense = functools.partial(dense_attention, pattern=pattern, scale=scale)
    if options.get("dropout_p"):
        keys = math.prod(key.shape[1:-2])
        unused = int(keys == 0)  # Without keys, extra tokens are numbered from 1.
        columns = unused + keys + (tensors["dextra_key"].shape[1] if "dextra_key" in tensors else 0)
        sizes = len(query), query.shape[-2], math.prod(query.shape[1:-2]), columns
        dense = functools.partial(dense, kept=kept_pairs(*sizes, options["dropout_p"], query.device)[..., unused:])
    got = got or _results(call, tensors, options, grads, wanted)
    plain = _dense_results(dense, tensors, options, grads, wanted)
    exact = _dense_results(dense, {name: tensor.double() for name, tensor in tensors.items()}, options, grads, wanted)

    sums = torch.promote_types(query.dtype, torch.float32)
    for name, want in exact.items():
        result = got[name]
        assert (result.shape, result.dtype) == (
            want.shape,
            sums if name == "lse" else tensors.get(name, query).dtype,
        ), name
        assert result.is_contiguous(), name
        finite = want.isfinite()
        assert torch.equal(result[~finite].double(), want[~finite]), name
        unit = max(torch.finfo(result.dtype).eps, torch.finfo(sums if name == "lse" else query.dtype).eps)
        error = _largest((result - want)[finite])
        plain_error = _largest((plain[name] - want)[finite].nan_to_num(0, 0, 0))
        rounding = (unit + 16 * torch.finfo(sums).eps) * max(_largest(want[finite]), 1)
        assert error <= 2 * plain_error + rounding, f"{name}: {error:.3g}, against {plain_error:.3g} for plain PyTorch"
    return got

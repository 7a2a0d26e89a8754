"""The names, errors and switches of the blksprs stand-in, its memory of layouts, and PyTorch's compiler."""

import gc
import importlib
import inspect
import itertools
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

from foveal.compat._blksprs import operands, switches
from foveal.sparse import Layout
from tests.support import blksprs_cases
from tests.support.blksprs_cases import S, assert_close, blocks, full, generations, indices, layout
from tests.support.graphs import captured
from tests.support.sparse_cases import densified

bs = blksprs_cases.bs
SHORT = {"L": "sparsity_layout", "S": "sparsity_block_size"}
EIGHT = "q L_q k L_k v L_v attention_layout S"
TERMS = "scale=None attention_mask=None L_mask=None"
TOOLS = {"do_shape_blocksparse": "x", "undo_shape_blocksparse": "x shape"}
FIRST = {
    "ops.conversion": {
        "to_sparse": "x L S T",
        "to_dense": "x L S fill_value=0 T",
        "adapt_layout": "x L_from S_from S_to preprocess_data=None T",
    },
    "ops.distribution": {
        "gather": "src L_src idx L_idx S T",
        "scatter": "src L_src idx L_tgt S T",
        "scatter_reduce": "src L_src idx L_tgt S reduce_op='sum' T",
    },
    "ops.exp": {"exp": "x S T"},
    "ops.matmul": {"matmul": "x L_x y L_y L_output S T"},
    "ops.softmax": {"softmax": "x L S T"},
    "ops.transpose": {"transpose": "x L S T"},
    "layouting.sparsity_layout": {
        "build_sparsity_layout": "x S T",
        "build_sparsity_layout_adaption": "x L_from S_from S_to T",
    },
    "layouting.distribution_layout": {"build_distribution_layout": "indices L_indices size_target S T"},
    "misc.broadcast_ops": dict.fromkeys(("broadcast_add", "broadcast_sub"), "x y L_output S T"),
    "misc.repeat_interleave": {"repeat_interleave": "x L repeats S T"},
    "misc.row_wise": {
        **dict.fromkeys(("row_wise_sum", "row_wise_max"), "x L S flag_slice_only=False T"),
        **dict.fromkeys(("row_wise_add", "row_wise_sub"), "x L_x y S T"),
    },
    "utils.tools": TOOLS,
}
SECOND = {
    "ops.conversion": {
        **dict.fromkeys(("to_sparse", "to_sparse_shaped", "to_blksprs", "to_sparse_row_striped"), "x L S C"),
        **dict.fromkeys(
            ("to_dense", "to_dense_shaped", "from_blksprs", "to_dense_row_striped"), "x L S fill_value=0 C"
        ),
        "is_row_striped_layout": "L C",
        "adapt_layout": "x L_from S_from S_to L_to=None",
    },
    "ops.distribution": {
        "gather": "src L_src dim idx L_idx S C",
        "scatter": "src L_src dim idx L_tgt S C",
        "scatter_reduce": "src L_src dim idx L_tgt S reduce_op='sum' C",
    },
    "ops.matmul": {"matmul": "x L_x y L_y L_output S C"},
    "ops.softmax": {"softmax": "x L S flag_fused=True C", "softmax_fused": "x L S C"},
    "ops.transpose": {"transpose": "x L S C"},
    "ops.repeat": dict.fromkeys(("repeat", "repeat_interleave"), "x L_x repeats S L_output=None C"),
    "ops.partitioning": dict.fromkeys(("split", "merge"), "x L partitions dim S C"),
    "ops.flash_attention": {
        "flash_attention": f"{EIGHT} {TERMS} attention_bias=None L_bias=None C L_o=None causal_lengths=None",
        "flash_attention_build_layout_cache": """attention_layout L_q=None L_k=None L_v=None n_seq_blocks_q=None
            n_seq_blocks_k=None n_head_blocks=None L_o=None n_head_blocks_v=None C L_mask=None L_bias=None""",
    },
    "ops.misc.broadcast_ops": dict.fromkeys(("broadcast_add", "broadcast_sub"), "x y L_output S"),
    "ops.misc.row_wise": {
        **dict.fromkeys(("row_wise_sum", "row_wise_max"), "x L S flag_slice_only=False"),
        **dict.fromkeys(("row_wise_add", "row_wise_sub"), "x L_x y S"),
    },
    "layouting.sparsity_layout": {
        **dict.fromkeys(("build_sparsity_layout", "build_sparsity_layout_full"), "x S"),
        "build_sparsity_layout_adaption": "x L_from S_from S_to",
        **{f"build_sparsity_layout_matmul{suffix}": "L_x L_y" for suffix in ("", "_fast", "_outer")},
    },
    "layouting.distribution_layout": {"build_distribution_layout": "indices L_indices dim size_target S"},
    "utils.processing": {
        "apply_torch_linear": "x L S linear bias=None",
        "apply_torch_linear_cached": "x L S linear bias=None C",
        "apply_function_applicable_row_wise": "x L S function",
        "apply_torch_normalisation": "x L S normalisation",
        "apply_torch_dropout": "x L S dropout",
    },
    "utils.tools": TOOLS,
}
NEWEST = {
    "ops.flash_attention": {
        "flash_attention_relative_embeddings": f"""{EIGHT} query_relations key_relations relative_embeddings
            relation_bounds key_relations_are_unique=None causal_lengths=None query_relation_validity=None
            key_relation_validity=None {TERMS} C L_o=None""",
        "flash_attention_relative_embedding": f"""{EIGHT} query_relations key_relations relative_embedding relation_min
            relation_max key_relations_are_unique=False causal_lengths=None {TERMS} C L_o=None""",
    },
    "layouting.sparsity_layout": {
        "build_causal_self_attention_layout": "valid_lengths S",
        "build_causal_self_attention_mask": "valid_lengths attention_layout S",
        "build_causal_window_self_attention_layout": "valid_lengths S window_size",
        "build_causal_window_self_attention_mask": "valid_lengths attention_layout S window_size",
    },
}


def spelled(word):
    whole = {"C": "layout_cache=None", "T": "triton_block_size=None"}
    return whole.get(word) or SHORT.get(word[0], word[0]) + word[1:]


def functions(table):
    """Checks each one's parameters and defaults."""
    for path, entries in table.items():
        for name, words in entries.items():
            function = getattr(importlib.import_module(f"blksprs.{path}"), name)
            parameters = inspect.signature(function).parameters.values()
            got = [each.name + ("" if each.default is each.empty else f"={each.default!r}") for each in parameters]
            assert got == [spelled(word) for word in words.split()], name
            yield path.rpartition(".")[0], name, function


@generations("2.5", "2.6", None)
def test_names_of_the_second_generation(bs):
    is_newest = bs.__version__ == "2.6.0"
    for package, name, function in [*functions(SECOND), *functions(NEWEST if is_newest else {})]:
        assert getattr(importlib.import_module(f"blksprs.{package}"), name) is function
    assert hasattr(bs.ops, "flash_attention_relative_embeddings") == is_newest
    assert bs.utils.blksprs_tensor.BlksprsTensor is bs.BlksprsTensor


@generations("1.4")
def test_names_of_the_first_generation(bs):
    homes = {"ops": bs, "layouting": bs.layout, "misc": bs.misc, "utils": bs.util}
    for package, name, function in functions(FIRST):
        assert name == "adapt_layout" or getattr(homes[package], name) is function
    assert bs.ops.matmul is bs.ops.matmul.matmul is bs.matmul
    assert (bs.__version__, hasattr(bs, "BlksprsTensor")) == ("1.4.2", False)


@generations("2.6")
def test_a_named_generation_has_no_older_names(bs):
    assert not any(hasattr(bs, name) for name in ("matmul", "layout", "misc", "util"))


def test_shared_modules_tell_the_generations_by_the_arguments(bs):
    mask, ops, cache = layout(2, 2, 2), bs.ops, {}
    x, index = blocks(mask), indices(mask, 0, 32)
    calls = [
        (ops.to_sparse, (densified(x, mask), mask, S), cache),
        (ops.matmul, (x, mask, x, mask, mask, S), cache),
        (ops.softmax, (x, mask, S), False),
        (lambda *given, **options: ops.transpose(*given, **options)[0], (x, mask, S), cache),
    ]
    for function, given, last in calls:
        new, old = function(*given, last), function(*given, 8)
        assert (type(new), type(old), type(function(*given))) == (bs.BlksprsTensor, torch.Tensor, bs.BlksprsTensor)
        assert torch.equal(new, old)
        with pytest.raises(ValueError, match="triton_block_size must be at most"):
            function(*given, triton_block_size=32)
        with pytest.raises(ValueError, match="triton_block_size must be a power of 2"):
            function(*given, 3)
    assert torch.equal(ops.softmax(x, mask, S, None), ops.softmax(x, mask, S))
    assert torch.equal(ops.to_dense(x, mask, S, 1, 8), ops.to_dense(x, mask, S, 1, cache))
    for function in ops.gather, ops.scatter, ops.scatter_reduce:
        assert torch.equal(function(x, mask, index, mask, S), function(x, mask, 2, index, mask, S))
    by_keywords = {"idx": index, "sparsity_layout_idx": mask, "sparsity_block_size": S}
    assert torch.equal(ops.gather(x, mask, **by_keywords), ops.gather(x, mask, dim=2, **by_keywords))
    reached = bs.layouting.build_distribution_layout
    assert torch.equal(reached(index, mask, torch.Size([2, 32, 32]), S), reached(index, mask, 2, (2, 32, 32), S))
    want, made = ops.adapt_layout(x, mask, S, 32)
    assert torch.equal(ops.adapt_layout(x, mask, S, 32, made)[0], want)
    for given, options in (({},), {}), ((None, 8), {}), ((), {"preprocess_data": None}), ((), {"triton_block_size": 8}):
        assert torch.equal(ops.adapt_layout(x, mask, S, 32, *given, **options), want)


def test_wrapping_keeps_the_gradient(bs):
    x = torch.ones(1, S, S, requires_grad=True)
    doubled = bs.BlksprsTensor.wrap(x) * 2
    doubled.sum().backward()
    assert isinstance(doubled, bs.BlksprsTensor)
    assert (x.grad == 2).all()


L, X, DENSE = full(2, 2, 2), torch.ones(8, S, S), torch.ones(2, 32, 32)
INDEX, QKV, PLACES = X.long(), (X, L, X, L, X, L, L, S), torch.zeros(1, 2, 32, dtype=torch.int64)
RELATIVE = *QKV, PLACES, PLACES, DENSE[:, :3]
ERRORS = [
    ("dimensions", "ops.to_sparse", DENSE[0], L, S),
    ("dimensions", "ops.to_sparse", DENSE, L[0], S),
    ("dimensions", "ops.to_dense", X[0], L, S),
    ("at least 16", "ops.to_sparse", DENSE, L, 8),
    ("power of 2", "ops.to_dense", X, L, 24),
    ("must be an integer", "ops.to_dense", X, L, 16.0),
    ("divisible", "ops.to_sparse", DENSE[:, :30], L, S),
    ("must have shape", "ops.to_sparse", DENSE, L[:1], S),
    ("0 or 1", "ops.to_sparse", DENSE, L * 2, S),
    ("layout's 8 blocks", "ops.to_dense", X[:7], L, S),
    ("blocks of 32 by 32", "ops.to_dense", X, L, 32),
    ("same device", "ops.to_dense", X.to("meta"), L, S),
    ("layout_cache must be a dict", "ops.softmax_fused", X, L, S, []),
    ("flag_fused must be a bool", "ops.softmax", X, L, S, "fast", None),
    ("float", "ops.softmax", INDEX, L, S),
    ("float", "ops.matmul", INDEX, L, INDEX, L, L, S),
    ("same dtype", "ops.matmul", X, L, X.half(), L, L, S),
    ("batch dimensions", "ops.matmul", X, L, X[:4], L[:1], L, S),
    ("inner dimensions", "layouting.build_sparsity_layout_matmul", L, L[:, :1]),
    ("Output sparsity layout shape", "ops.matmul", X, L, X, L, L[:1], S),
    ("Output sparsity layout shape", "ops.repeat", X, L, (2, 1, 1), S, L),
    ("Output sparsity layout shape", "ops.repeat_interleave", X, L, 2, S, L),
    ("Output sparsity layout shape", "ops.adapt_layout", X, L, S, 32, L),
    ("Output sparsity layout shape", "ops.misc.broadcast_add", DENSE[0, :2], DENSE[0, :2], L[:1], S),
    ("Output sparsity layout shape", "ops.flash_attention", *QKV, *[None] * 6, L[:1]),
    ("3 integers", "ops.repeat", X, L, (2, 1), S),
    ("divisible", "ops.split", X, L, 3, 2, S),
    ("divisible", "ops.merge", X, L, 3, 2, S),
    ("int32 or int64", "ops.gather", X, L, 2, X, L, S),
    ("layout's 8 blocks", "ops.scatter", X, L, 2, INDEX[:4], L, S),
    ("reduce_op", "ops.scatter_reduce", X, L, 2, INDEX, L, S, "max"),
    ("size_target must be divisible", "layouting.build_distribution_layout", INDEX, L, 2, (2, 32, 40), S),
    ("x and y must have the same dtype", "ops.misc.broadcast_add", DENSE[0, :2], DENSE[0, :2].half(), L, S),
    ("same device", "ops.misc.broadcast_sub", *[DENSE[0, :2].to("meta")] * 2, L, S),
    ("y must have shape", "ops.misc.row_wise_add", X, L, X, S),
    ("divisible", "utils.apply_torch_linear", X, L, S, torch.nn.Linear(32, 8)),
    ("function's result", "utils.apply_function_applicable_row_wise", X, L, S, lambda rows: rows[..., :1]),
    ("sparsity_layout_mask is required", "ops.flash_attention", *QKV, None, X),
    ("sparsity_layout_bias is required", "ops.flash_attention", *QKV, None, None, None, X),
    ("sparsity_layout_mask must have shape", "ops.flash_attention", *QKV, None, X[:4], L[:1]),
    ("attention_layout must have shape", "ops.flash_attention", *QKV[:6], L[:1], S),
    ("same dtype", "ops.flash_attention", X.half(), *QKV[1:]),
    ("from 0 to the 32 tokens", "ops.flash_attention", *QKV, *[None] * 7, torch.tensor([1, 33])),
    ("must hold integers", "ops.flash_attention", *QKV, *[None] * 7, torch.ones(2)),
    ("as many queries as keys", "ops.flash_attention", X[:4], L[:, :1], *QKV[2:6], L[:, :1], S, *[None] * 7, [1, 1]),
    ("n_seq_blocks_q must be 2", "ops.flash_attention_build_layout_cache", L, L, L, L, 3),
    ("1 to 8 pairs", "ops.flash_attention_relative_embeddings", *RELATIVE, [(0, 0)] * 9),
    ("lower bound", "ops.flash_attention_relative_embeddings", *RELATIVE, [(1, 0)]),
    ("relative_embeddings must have shape", "ops.flash_attention_relative_embeddings", *RELATIVE, [(0, 3)]),
    ("same dtype", "ops.flash_attention_relative_embeddings", *RELATIVE[:-1], DENSE[:, :1].half(), [(0, 0)]),
    ("window_size", "layouting.build_causal_window_self_attention_layout", [3], S, 0),
    ("at least 0", "layouting.build_causal_self_attention_layout", torch.tensor([-3]), S),
    ("not be complex", "ops.to_sparse", DENSE, L.cfloat(), S),
    ("not supported", "ops.to_sparse", DENSE.cfloat(), L, S),
    ("not supported", "ops.transpose", X.to(torch.float8_e4m3fn), L, S),
    ("not supported", "ops.gather", X.cfloat(), L, 2, INDEX, L, S),
    ("not supported", "layouting.build_sparsity_layout", DENSE.cfloat(), S),
    ("not supported", "utils.apply_function_applicable_row_wise", X, L, S, torch.Tensor.cfloat),
    ("provided together", "ops.flash_attention", *QKV, None, None, L),
    ("provided together", "ops.flash_attention", *QKV, None, None, None, None, L),
    ("only 0 or 1, got 2", "ops.flash_attention", *QKV, None, X * 2, L),
    ("same dtype", "ops.misc.row_wise_sub", X.half(), L, X[:4], S),
    ("floats or integers", "ops.misc.row_wise_sub", X.bool(), L, X[:4].bool(), S),
    ("does not support torch.int8", "ops.scatter_reduce", X.char(), L, 2, INDEX, L, S),
    ("does not support torch.bool", "ops.scatter_reduce", X.bool(), L, 2, INDEX, L, S),
    ("must hold integers", "layouting.build_distribution_layout", X, L, 2, (2, 32, 32), S),
    ("to be subtracted", "ops.misc.broadcast_sub", *[DENSE[0, :2].bool()] * 2, L, S),
    ("to be subtracted", "misc.broadcast_sub", *[DENSE[0, :2].bool()] * 2, L, S),
    ("3 dimensions", "utils.undo_shape_blocksparse", DENSE[0], (32, 32)),
    ("at least 2 dimensions", "utils.undo_shape_blocksparse", DENSE, (32,)),
    ("batch dimension", "utils.undo_shape_blocksparse", DENSE, (3, 32, 32)),
    ("triton_block_size", "exp", X, S, 32),
    ("power of 2", "to_dense", X, L, 3),
]
VALIDATORS = [  # The fragment, and arguments that pass and that fail.
    ("dimensions", "dimensions", (X, X), (X, X[0])),
    ("contiguous", "contiguous", (X,), (X.mT,)),
    ("float", "dtype_float", (X.half(),), (X, INDEX)),
    ("same dtype", "dtype_float", (X, X), (X, X.half())),
    ("int32", "dtype_int", (INDEX, INDEX.int()), (X,)),
    ("same device", "device", (X, L), (X, X.to("meta"))),
    ("0 or 1", "sparsity_layout", (L, L.float()), (L / 2,)),
    ("8 blocks", "sparsity", (S, (X, L)), (S, (X[1:], L))),
    ("must have shape", "sparsity_dense", (S, (DENSE, L)), (32, (DENSE, L))),
    ("at least 16", "sparsity_block_size", (S,), (8,)),
    ("divisible", "sparsity_block_size", (S, X, (3, 32, 48)), (32, (3, 32, 48))),
    ("Mine must have shape", "shape", (X, [8, S, S]), (X, (8,), "Mine")),
    ("n must be", "positive_integer", (1, "n"), (True, "n")),
    ("n must be at least 1", "positive_integer_tuple", ((1, 2), 2, "n"), ((1, 0), 2, "n")),
    ("float32", "dtype_float_32", (X,), (X.half(),)),
    ("integers", "dtype_integral", (X.char(),), (X,)),
    ("not supported", "dtype_supported", (L, X), (X.cfloat(),)),
    ("same dtype", "same_dtype", (L, L), (L, X)),
    ("0 or 1", "binary", (X, L), (X * 2,)),
    ("n must be at least 0", "non_negative_integer", (0, "n"), (-1, "n")),
    ("n must be at least 0", "non_negative_integer_tuple", ((0, 2), 2, "n"), ((1, -1), 2, "n")),
    ("a must be divisible by b", "divisible", (4, 2, "a", "b"), (3, 2, "a", "b")),
]


@pytest.mark.parametrize("case", ERRORS, ids=[f"{name}: {fragment}" for fragment, name, *_ in ERRORS])
def test_errors(bs, case):
    fragment, path, *arguments = case
    package, _, name = f"blksprs.{path}".rpartition(".")
    with pytest.raises(ValueError, match=fragment):
        getattr(importlib.import_module(package), name)(*arguments)


def test_an_argument_of_the_wrong_type_is_a_type_error(bs):
    validation = bs.utils.validation
    for call in (
        lambda: validation.validate_positive_integer(True, "count"),
        lambda: validation.validate_positive_integer_tuple((1, 2.5), 2, "counts"),
        lambda: validation.validate_sparsity_block_size(16.0),
        lambda: validation.validate_dimension(1.0),
        lambda: bs.ops.split(X, L, 2.0, 2, S),
        lambda: bs.ops.flash_attention(*QKV, causal_lengths=torch.ones(2)),
        lambda: bs.layouting.build_causal_self_attention_layout(torch.ones(2), S),
        lambda: bs.ops.flash_attention_relative_embeddings(*QKV, PLACES.float(), *RELATIVE[-2:], [(0, 2)]),
    ):
        with pytest.raises(TypeError, match="integer"):
            call()


def test_validators_of_dims_and_indices(bs):
    validation = bs.utils.validation
    assert validation.validate_dimension(-1) == 2
    validation.validate_indices(INDEX, 0, (2, 1, 1))
    for call in lambda: validation.validate_dimension(3), lambda: validation.validate_indices(INDEX, 1, (2, 1, 1)):
        with pytest.raises(IndexError, match="out of"):
            call()


@generations("2.5")
def test_2_5_takes_what_2_6_refuses(bs):
    assert_close(bs.ops.flash_attention(*QKV, None, None, L), X)
    assert bs.ops.to_sparse(DENSE.to(torch.float8_e4m3fn), L, S).dtype == torch.float8_e4m3fn
    assert type(bs.ops.misc.row_wise_sum(X, L, S, True)[0]) is bs.BlksprsTensor


def test_what_is_not_compressed_is_a_plain_tensor(bs):
    x, mask, misc = bs.BlksprsTensor.wrap(X), bs.BlksprsTensor.wrap(L), bs.ops.misc
    results = [
        *misc.row_wise_sum(x, mask, S, True),
        *misc.row_wise_max(x, mask, S, True),
        bs.ops.adapt_layout(x, mask, S, S, mask)[1],
        bs.ops.repeat(x, mask, (1, 1, 1), S, mask)[1],
        bs.ops.transpose(x, mask, S)[1],
        bs.ops.to_dense(x, mask, S),
        bs.layouting.build_sparsity_layout_matmul(mask, mask),
    ]
    assert {type(each) for each in results} == {torch.Tensor}


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16], ids=str)
def test_a_distribution_layout_takes_narrow_indices(bs, dtype):
    for dim in (2,), ():
        made = bs.layouting.build_distribution_layout((X[:1] * 17).to(dtype), full(1, 1, 1), *dim, (1, S, 20 * S), S)
        assert made.nonzero().tolist() == [[0, 0, 1]]


@pytest.mark.parametrize("block", [4, S])
def test_without_a_generation_the_older_calls_refuse_an_index_out_of_range(bs, block):
    x, mask = torch.ones(1, block, block), full(1, 1, 1)
    for function in bs.gather, bs.scatter_reduce:
        assert function(x, mask, x.long(), mask, block).sum() == block * block
        with pytest.raises(IndexError, match=f"holds {block}"):
            function(x, mask, x.long() * block, mask, block)


def test_compiled_code_refuses_an_index_out_of_range(bs):
    torch.compiler.reset()
    compiled = torch.compile(lambda index: bs.ops.gather(X, L, 2, index, L, S), backend="aot_eager", fullgraph=True)
    assert_close(compiled(INDEX), X)
    with pytest.raises(IndexError, match="holds 32"):
        compiled(INDEX * 32)


def test_errors_of_relative_keywords(bs):
    for fragment, options in (
        ("given together", {"key_relation_validity": PLACES.bool()}),
        ("must be bool", {"key_relation_validity": PLACES, "query_relation_validity": PLACES}),
        ("key_relations_are_unique", {"key_relations_are_unique": (True, True)}),
    ):
        with pytest.raises(ValueError, match=fragment):
            bs.ops.flash_attention_relative_embeddings(*RELATIVE, [(0, 2)], **options)


@pytest.fixture
def own_switches(monkeypatch):
    monkeypatch.setattr(type(switches.switches), "validates", True)
    yield
    vars(switches.switches).clear()


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def refuses(function, *arguments):
    try:
        function(*arguments)
    except (ValueError, IndexError):
        return True
    return False


@pytest.mark.usefixtures("own_switches")
def test_validators_and_their_switch(bs):
    for fragment, name, good, bad in VALIDATORS:
        validate = getattr(bs.utils.validation, f"validate_{name}")
        validate(*good)
        bs.utils.disable_validation()
        validate(*bad)
        assert in_thread(lambda validate=validate, bad=bad: refuses(validate, *bad))
        bs.utils.enable_validation()
        with pytest.raises(ValueError, match=fragment):
            validate(*bad)


@pytest.mark.usefixtures("own_switches")
def test_without_validation_values_go_unread_but_shapes_are_checked(bs):
    twos = L * 2
    bs.utils.disable_validation()
    assert not bs.ops.gather(X, twos, 2, INDEX * 99, L, S).any()
    assert refuses(bs.ops.to_dense, X[1:], L, S)
    bs.utils.enable_validation()
    assert refuses(bs.ops.to_dense, X, twos, S)


@generations("1.4")
@pytest.mark.usefixtures("own_switches")
def test_the_first_generation_disables_validation_in_every_thread(bs):
    bs.utils.validation.validate_sparsity_block_size(2, X)
    assert refuses(bs.utils.validation.validate_dimensions, X[0])
    in_thread(bs.util.disable_validation)
    assert not refuses(bs.utils.validation.validate_dimensions, X[0])


@pytest.mark.usefixtures("own_switches")
def test_the_switch_for_contiguity(bs):
    ensure, view = bs.utils.validation.ensure_contiguous, X.mT
    bs.utils.disable_contiguous()
    assert ensure(view) is view
    assert in_thread(lambda: ensure(view).is_contiguous())
    bs.utils.enable_contiguous()
    assert [each.is_contiguous() for each in ensure(view, view)] == [True, True]


@pytest.fixture
def builds(monkeypatch):
    """A weak reference to every layout whose tables are made."""
    made, build = [], Layout._build
    monkeypatch.setattr(Layout, "_build", lambda self, *given: made.append(weakref.ref(self)) or build(self, *given))
    return made


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_tables_are_made_once(bs, builds, mode):
    with mode():
        mask = layout(2, 2, 2).int()
        x, counts = blocks(mask), []
        for _ in range(2):
            square = bs.ops.matmul(x, mask, *bs.ops.transpose(x, mask, S), mask, S)
            bs.ops.misc.row_wise_sub(square, mask, bs.ops.misc.row_wise_max(square, mask, S)[0], S)
            bs.ops.flash_attention(square, mask, x, mask, x, mask, mask, S, causal_lengths=torch.tensor([9, 20]))
            counts.append(len(builds))
    assert counts[0] == counts[1] > 0


WRITES = {
    "in place": lambda mask: mask.copy_(mask.flip(2)),
    "view": lambda mask: mask[0].copy_(mask[0].flip(1)),
    "data": lambda mask: mask.data.copy_(mask.flip(2)),
    "new data": lambda mask: setattr(mask, "data", mask.flip(2)),
    "dlpack": lambda mask: torch.from_dlpack(mask).copy_(mask.flip(2)),
    "numpy": lambda mask: np.copyto(mask.numpy(), mask.flip(2).numpy()),
    "swap": lambda mask: torch.utils.swap_tensors(mask, mask.flip(2)),
}


@pytest.mark.parametrize("device", blksprs_cases.DEVICES)
@pytest.mark.parametrize("origin", ["bool", "float", "inference", "result", "expanded"])
def test_a_changed_layout_is_noticed(bs, origin, device):
    x = torch.ones(1, S, S, device=device)
    for (how, write), cache in itertools.product(WRITES.items(), [None, {}]):
        if (how == "numpy" and device != "cpu") or (origin == "expanded" and how in ("new data", "swap")):
            continue
        with torch.inference_mode(origin == "inference"):
            mask = torch.tensor([[[1, 0]]], dtype=torch.float32 if origin == "float" else torch.bool, device=device)
            mask = bs.ops.transpose(x, mask.mT, S)[1] if origin == "result" else mask
            given = mask.expand(2, 1, 2) if origin == "expanded" else mask
            for want in [1, 0], [0, 1]:
                dense = bs.ops.to_dense(x.expand(len(given), S, S), given, S, layout_cache=cache)
                assert dense[-1, 0, ::S].tolist() == want, how
                write(mask)


def test_changed_indices_and_lengths_are_checked_again(bs):
    index, lengths = INDEX.clone(), torch.tensor([3, 4])
    bs.ops.gather(X, L, 2, index, L, S)
    bs.ops.flash_attention(*QKV, causal_lengths=lengths)
    index.data[0, 0, 0] = lengths.data[0] = 33
    with pytest.raises(IndexError, match="holds 33"):
        bs.ops.gather(X, L, 2, index, L, S)
    with pytest.raises(ValueError, match="got 33"):
        bs.ops.flash_attention(*QKV, causal_lengths=lengths)


def test_the_output_layout_in_a_cache_follows_the_call(bs):
    cache = bs.ops.flash_attention_build_layout_cache(L, L, L, L)
    cache["sparsity_layout_o"].data.zero_()
    bs.ops.flash_attention(*QKV, layout_cache=cache)
    assert cache["sparsity_layout_o"].all()


def test_a_layout_is_compared_once_in_a_call(bs, monkeypatch):
    calls, equal = [], torch.equal
    bs.ops.flash_attention(*QKV)
    monkeypatch.setattr(torch, "equal", lambda *pair: calls.append(pair) or equal(*pair))
    bs.ops.flash_attention(*QKV)
    bs.ops.matmul(X, L, X, L, L, S)
    assert len(calls) == 2


def test_an_exported_program_reads_its_layout(bs):
    class Model(torch.nn.Module):
        def forward(self, x, mask):
            return bs.ops.to_dense(bs.ops.softmax(x, mask, S), mask, S)

    mask = layout(2, 2, 2)
    x = blocks(mask).detach()
    Model()(x, mask)
    program = torch.export.export(Model(), (x, mask)).module()
    assert_close(program(x, mask.flip(1)), Model()(x, mask.flip(1)))


def test_a_returned_layout_is_the_callers_own(bs):
    first, second = (bs.ops.transpose(X, L, S)[1] for _ in range(2))
    first.zero_()
    assert second.all()
    assert bs.ops.transpose(X, L, S)[1].all()


def test_a_layout_cache_serves_equal_layouts(bs, builds):
    cache = {}
    for _ in range(3):
        bs.ops.softmax(X, L.clone(), S, layout_cache=cache)
    assert len(builds) == 1


def test_tables_from_inference_mode_serve_training(bs):
    mask = layout(2, 2, 2)
    x = blocks(mask)
    with torch.inference_mode():
        _, made = bs.ops.transpose(x, mask, S)
    bs.ops.to_dense(bs.ops.transpose(x, mask, S)[0], made, S).sum().backward()
    assert (x.grad == 1).all()


def test_tables_die_with_their_layout_and_are_bounded(bs, builds, monkeypatch):
    bs.ops.transpose(X, L.clone(), S)
    assert [reference() for reference in builds] == [None, None]
    monkeypatch.setattr(operands.LAYOUTS, "_room", 8)
    monkeypatch.setattr(operands.LAYOUTS, "_entries", {})
    masks = [L.clone() for _ in range(20)]
    for mask in masks:
        bs.ops.is_row_striped_layout(mask)
    gc.collect(0)
    assert 0 < sum(reference() is not None for reference in builds) <= 8


def test_function_transforms(bs):
    mask, cache = layout(2, 2, 2), {}
    x = blocks(mask)

    def loss(x):
        return bs.ops.to_dense(*bs.ops.transpose(bs.ops.softmax(x, mask, S, True, cache), mask, S), S).square().sum()

    got = torch.func.grad(loss)(x)
    assert_close(got, torch.autograd.grad(loss(x), x)[0])
    assert_close(torch.func.vmap(loss)(torch.stack([x, x])), loss(x).expand(2))


def _products(bs, x, mask, index, cache):
    scores = bs.ops.matmul(x, mask, *bs.ops.transpose(x, mask, S), mask, S, layout_cache=cache)
    return (bs.ops.to_dense(bs.ops.softmax(scores * 0.1 + x, mask, S), mask, S),)


def _attention(bs, x, mask, index, cache):
    given, places = (x, mask, x, mask, x, mask, mask, S), torch.arange(32).expand(2, 32)
    table = x[:2, :5].repeat(1, 1, 2)
    return (
        bs.ops.flash_attention(*given, None, index > 25, mask, x, mask, cache, causal_lengths=places[:, 20]),
        bs.ops.flash_attention_relative_embedding(*given, places, places, table, -2, 2),
    )


def _others(bs, x, mask, index, cache):
    ops = bs.ops
    bs.utils.validation.validate_sparsity(S, (x, mask))
    return (
        ops.to_sparse(ops.to_dense(x, mask, S), mask, S) + x,
        ops.gather(x, mask, 2, index, mask, S),
        ops.scatter_reduce(x, mask, 1, index, mask, S),
        ops.merge(*ops.split(*ops.repeat(x, mask, (1, 2, 1), S), 2, 2, S), 2, 2, S)[0],
        ops.adapt_layout(x, mask, S, 32)[0],
        ops.misc.broadcast_sub(x[0, :4].reshape(2, 32), x[0, 4:8].reshape(2, 32), mask, S) * x,
        ops.misc.row_wise_sub(x, mask, ops.misc.row_wise_max(x, mask, S)[0], S) * x,
        bs.utils.apply_function_applicable_row_wise(x, mask, S, torch.sin),
        bs.softmax(x[:, :4, :4], mask, 4, 2),
    )


def _slow(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("step", "options"),
    [
        _slow(_products, {"fullgraph": True}),
        (_products, {}),
        _slow(_products, {"fullgraph": True, "dynamic": True}),
        _slow(_products, {"backend": "inductor"}),
        *(_slow(step, {"fullgraph": whole}) for step in (_attention, _others) for whole in (False, True)),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_compile(bs, step, options):
    torch.compiler.reset()
    mask, cache = layout(2, 2, 2).int(), {}
    leaf, index = blocks(mask), indices(mask, 0, 32)
    compiled = torch.compile(step, **{"backend": "aot_eager", **options})
    for _ in range(2):
        x = bs.BlksprsTensor.wrap(leaf.detach()).requires_grad_()
        results = []
        for function in compiled, step:
            outs = function(bs, x, mask, index, cache)
            results.append([*outs, *torch.autograd.grad(outs, x, [out.detach().cos() for out in outs])])
        for got, want in zip(*results, strict=True):
            assert_close(got, want.as_subclass(torch.Tensor))
        mask.copy_(mask.flip(1, 2))


def test_compiled_code_takes_the_subclass_and_checks_the_count(bs):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, mask: bs.ops.softmax(x, mask, S), backend="aot_eager", fullgraph=True)
    x, grad = bs.BlksprsTensor.wrap(blocks(L).detach()).requires_grad_(), bs.BlksprsTensor.wrap(blocks(L).detach())
    got, want = (torch.autograd.grad(out, x, grad)[0] for out in (compiled(x, L), bs.ops.softmax(x, L, S)))
    assert_close(got, want.as_subclass(torch.Tensor))
    with pytest.raises(RuntimeError, match="as many blocks as its layout"):
        compiled(x, L.tril())


@pytest.mark.gpu
def test_cuda_graph(bs):
    mask = layout(2, 2, 2).cuda()
    x = blocks(mask).detach().cuda()
    graph, (out,) = captured(lambda: _products(bs, x, mask, None, None))
    x.mul_(2)
    graph.replay()
    assert_close(out, _products(bs, x, mask, None, None)[0])


_CHANGED_UNDER_A_GRAPH = """
import torch, foveal.compat
foveal.compat.install("blksprs")
from blksprs import ops

mask, x = torch.tensor([[[True, False]]], device="cuda"), torch.ones(1, 16, 16, device="cuda")
ops.to_dense(x, mask, 16)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    out = ops.to_dense(x, mask, 16)
graph.replay()
print(out.sum().item(), flush=True)
mask.logical_not_()
graph.replay()
torch.cuda.synchronize()
"""


@pytest.mark.gpu
def test_a_cuda_graph_fails_an_assertion_once_its_layout_has_changed():
    done = subprocess.run([sys.executable, "-c", _CHANGED_UNDER_A_GRAPH], capture_output=True, text=True, timeout=300)
    assert done.stdout.startswith("256.0"), done.stderr
    assert "device-side assert" in done.stderr

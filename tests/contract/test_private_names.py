"""Private names of PyTorch and Triton are used in a few files, so that a new release can break only those."""

import ast
import re

import pytest

from tests.support.paths import ROOT

PACKAGE = ROOT / "src" / "foveal"
HOMES = "_runtime/torch_compat.py", "_runtime/triton_compat.py", "_core/tracing/torch_compat.py"
OF_OTHER_LIBRARIES = {
    *("_asdict", "_fields", "_getframe", "_make", "_replace"),  # Python's.
    *("_attention_backend", "_attn_implementation", "_diffusers_hook", "_parallel_config"),  # Hugging Face's.
    "_kv_page_views",
}


def is_private(name):
    return re.fullmatch(r"_(?!foveal)[A-Za-z]\w*", name) is not None


def is_private_path(path):
    library, *parts = path.split(".")
    return library in ("torch", "triton") and any(map(is_private, parts))


def defined_names(tree):
    """Yield the names of the members of its classes, and of the attributes that it sets on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            for member in node.body:
                targets = getattr(member, "targets", None) or [getattr(member, "target", member)]
                yield from (getattr(target, "id", None) or getattr(target, "name", None) for target in targets)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def imported_paths(tree):
    """Yield each name that an absolute import binds, with the dotted path that it imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((each.asname or each.name.partition(".")[0], each.name) for each in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ((each.asname or each.name, f"{node.module}.{each.name}") for each in node.names)


def private_uses(tree, own):
    """Return the private names that it imports or reaches. An attribute whose name is not in `own` is a library's."""
    imports = list(imported_paths(tree))
    found = {path for _, path in imports if is_private_path(path)}
    from_libraries = {name for name, path in imports if path.partition(".")[0] in ("torch", "triton")}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner, name = node.value, node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            owner, name = node.args[0], str(getattr(node.args[1], "value", ""))
        else:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and is_private_path(node.value):
                found.add(node.value)
            continue
        if is_private(name) and (name not in own or ast.unparse(owner).partition(".")[0] in from_libraries):
            found.add(f"{ast.unparse(owner)}.{name}")
    return found


def test_private_names_are_used_only_in_their_homes():
    trees = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}
    own = OF_OTHER_LIBRARIES.union(*map(defined_names, trees.values()))
    uses = {name: private_uses(tree, own) for name, tree in trees.items() if not name.startswith(HOMES)}
    assert {name: found for name, found in uses.items() if found} == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch._dynamo", {"torch._dynamo"}),
        ("from torch.utils import _pytree as pytree", {"torch.utils._pytree"}),
        ("from triton._C.libtriton import ir", {"triton._C.libtriton.ir"}),
        ("import torch; torch._check(x)", {"torch._check"}),
        ("import triton.language as tl; tl.core._check", {"tl.core._check"}),
        ("import_module('torch._dynamo.types')", {"torch._dynamo.types"}),
        ("tensor._version", {"tensor._version"}),
        ("getattr(module, '_forward_hooks', None)", {"module._forward_hooks"}),
        ("import torch; pattern._check(torch.__version__)", set()),
    ],
)
def test_the_scan_finds_every_spelling(source, expected):
    assert private_uses(ast.parse(source), own={"_check"}) == expected

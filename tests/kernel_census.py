"""Finds the package's Triton kernels in its source, so that no list of them can fall behind."""

import ast
from pathlib import Path

import paceline


def package_sources():
    root = Path(paceline.__file__).parent
    folders = [root, *(each for each in root.iterdir() if each.is_symlink())]  # rglob need not follow links
    paths = {path for folder in folders for path in folder.rglob("*.py")}
    return {path.relative_to(root).as_posix(): path.read_text() for path in paths}


def launched_kernels(chip):
    """The names of the `triton.jit` functions that return nothing, that no other one calls, and that suit the chip."""
    nodes = [node for source in package_sources().values() for node in ast.walk(ast.parse(source))]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    jitted = [node for node in functions if any("jit" in ast.unparse(each) for each in node.decorator_list)]
    calls = [node for function in jitted for node in ast.walk(function) if isinstance(node, ast.Call)]
    names = [function.name for function in jitted if ast.unparse(function.returns) == "None"]
    called = {
        ast.unparse(call.func).rpartition(".")[2] for call in calls if not ast.unparse(call.func).startswith("tl.")
    }
    kernels = [name for name in names if name not in called]
    assert len(set(kernels)) == len(kernels), "reports name a kernel without its module, so no two may share a name"
    return set(kernels) - (set() if chip.dense_prefill else {"_join_parts"})

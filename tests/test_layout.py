"""Rules for the package layout: import order, import side effects, names and docstrings."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "eovsam"
IMPORT_ORDER = [
    *("errors", "utils", "structures", "runtime", "modeling", "checkpoint", "text", "data"),
    *("visualization", "inference", "calibration", "export", "evaluation", "training"),
    *("api", "engine", "batch", "server", "cli", "__main__"),
]


def get_module_name(path):
    parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


SYNTAX_TREES = {
    get_module_name(path): ast.parse(path.read_text()) for path in PACKAGE_DIRECTORY.rglob("*.py")
}


def iterate_imports(module):
    """Yield the name of every module that `module` imports, also inside functions."""
    for node in ast.walk(SYNTAX_TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in SYNTAX_TREES else node.module


def get_package(module):
    return module.split(".")[1]


def is_result_drawing_import(module, imported):
    """`Result.draw`, `blur` and `cutout` import the visualization package when called."""
    return module == "eovsam.structures.result" and get_package(imported) == "visualization"


IMPORT_GRAPH = {
    module: {
        imported
        for imported in iterate_imports(module)
        if imported.startswith("eovsam.") and not is_result_drawing_import(module, imported)
    }
    for module in SYNTAX_TREES.keys() - {"eovsam"}
}


def run_python(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True)


def test_packages_import_only_earlier_packages():
    assert set(map(get_package, IMPORT_GRAPH)) == set(IMPORT_ORDER)
    violations = [
        (module, imported)
        for module, imports in IMPORT_GRAPH.items()
        for imported in imports
        if IMPORT_ORDER.index(get_package(imported)) > IMPORT_ORDER.index(get_package(module))
    ]
    assert violations == []


def test_import_graph_is_acyclic():
    assert set(graphlib.TopologicalSorter(IMPORT_GRAPH).static_order()) == IMPORT_GRAPH.keys()


def test_only_engine_imports_detectron2():
    libraries = ("detectron2", "fvcore", "iopath", "yacs")
    packages = {
        get_package(module)
        for module in SYNTAX_TREES
        if any(imported.startswith(libraries) for imported in iterate_imports(module))
    }
    assert packages == {"engine"}


def test_public_class_names_are_unique():
    counts = Counter(
        node.name
        for tree in SYNTAX_TREES.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in counts.items() if count > 1] == []


def test_public_classes_and_functions_have_docstrings():
    undocumented = [
        f"{module}.{node.name}"
        for module, tree in SYNTAX_TREES.items()
        for node in tree.body
        if isinstance(node, ast.ClassDef | ast.FunctionDef)
        and not (node.name.startswith("_") or ast.get_docstring(node))
    ]
    assert undocumented == []


def test_cli_import_does_not_import_torch():
    assert "torch" not in run_python("import sys, eovsam.cli.main; print(*sys.modules)").split()


def test_import_sets_no_environment_variable_and_lite_imports_no_slow_library():
    program = (
        "import os, sys, numpy, torch; os.environ.pop('ONEDNN_PRIMITIVE_CACHE_CAPACITY', 0); "
        "environment = dict(os.environ); "
        "from eovsam import Segmenter; assert os.environ == environment; "
        "Segmenter.from_pretrained('lite', device='cpu', size=64)"
        "(numpy.zeros((48, 64, 3), 'uint8'), 'dog, okapi'); print(*sys.modules)"
    )
    assert {"sympy", "timm", "torchvision", "transformers"}.isdisjoint(run_python(program).split())

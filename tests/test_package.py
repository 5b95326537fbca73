import ast
import graphlib
import pkgutil
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import grimp
import pytest

import simmaster
from simmaster.config.loading import shipped_configs

PROJECT = Path(__file__).parents[1]
WITHOUT_TORCH = ["cli.main", "config.loading", "launch.process", "master.master", "runtime.train", "wire.messages"]


@pytest.mark.parametrize(
    "module",
    [
        *WITHOUT_TORCH,
        "simulators.process",
        "envs.multiprocessing.env",
        "finite_differences.kind",
        "tools.check",
        "comparison.compare",
        "sweeps.sweep",
        "simulators.loop",
        "window",
    ],
)
def test_a_module_imports_first_and_without_torch(module):
    code = f"import sys, simmaster.{module}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("simmaster", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_no_two_classes_share_a_name():
    nodes = (node for file in PROJECT.glob("simmaster/**/*.py") for node in ast.parse(file.read_text()).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_public_name_resolves():
    assert [name for name in simmaster.__all__ if not callable(getattr(simmaster, name))] == []


def test_a_wheel_built_from_the_source_archive_is_whole_and_finds_its_configs(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, PROJECT], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    code = "from simmaster.config.loading import shipped_configs as s; print(*s().values(), sep='\\n')"
    found = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert found == [str(tmp_path / "simmaster" / "configs" / name) for name in shipped_configs()]
    assert Path("simulators/__init__.py").is_file()
    assert Path("simmaster/report/page.css").is_file()
    assert [m.name for m in pkgutil.iter_modules(["simmaster"])] == [
        m.name for m in pkgutil.iter_modules(simmaster.__path__)
    ]

"""Compiling the kernels beside a run, and caching them. Only the slow test lets a compilation finish."""

import logging
import shutil
import threading
from contextlib import closing

import psutil
import pytest
from support import alive, command, lines, summary, wait_for
from threadpoolctl import threadpool_info, threadpool_limits

import simmaster
from simmaster.kernels import loading
from simmaster.kernels.loading import Kernels, cache_folder

SHORT = {"run.steps": 2000, "run.dir": "run", "simulators.processes": 0}


@pytest.fixture
def cold(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    cache_folder.cache_clear()
    yield tmp_path / "cache"
    cache_folder.cache_clear()


@pytest.fixture
def compiling_until(cold, tmp_path, monkeypatch):
    """Stands in for a compilation that lasts until the returned file exists."""
    done = tmp_path / "done"

    def compile_slowly(modules, caches, niceness):
        import time

        while not done.exists():
            time.sleep(0.01)

    monkeypatch.setattr(loading, "_compile", compile_slowly)
    return done


def paths_of(run_dir):
    return list(dict.fromkeys(line["compute_path"] for line in lines(run_dir, "metrics")))


@pytest.mark.parametrize(("compile", "path"), [("auto", "kernels"), (False, "torch")])
def test_a_run_says_which_path_it_is_on(compile, path, capsys):
    result = simmaster.train("cartpole.yaml", SHORT | {"run.compile": compile}, progress=True)
    assert paths_of("run") == [path] == [result["compute_path"]]
    assert f"Computing with {path}" in capsys.readouterr().out


def test_a_run_does_not_wait_for_a_compilation_and_leaves_none_running(cold):
    assert simmaster.train("cartpole.yaml", SHORT)["compute_path"] == "torch"
    assert not alive(psutil.Process().children(recursive=True))
    assert not list(cold.glob("*/complete"))


def test_a_run_moves_to_the_kernels_once_they_are_compiled(compiling_until, frequent_reports):
    def watch(run, metrics):
        compiling_until.touch()
        if metrics["compute_path"] == "kernels":
            run.stop()

    simmaster.train("cartpole.yaml", SHORT | {"run.steps": 1e6}, watch)
    assert paths_of("run") == ["torch", "kernels"]


@pytest.mark.parametrize("setting", ["run.deterministic", "run.compile"])
def test_a_run_that_must_fix_its_path_waits(compiling_until, setting, caplog):
    caplog.set_level(logging.INFO, "simmaster")
    finisher = threading.Thread(target=lambda: (wait_for(lambda: "compiling" in caplog.text), compiling_until.touch()))
    finisher.start()
    simmaster.train("cartpole.yaml", SHORT | {setting: True})
    finisher.join()
    assert paths_of("run") == ["kernels"]


def test_a_compilation_that_fails_is_explained_and_the_run_goes_on(cold, monkeypatch, caplog):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    assert simmaster.train("cartpole.yaml", SHORT | {"run.compile": True})["compute_path"] == "torch"
    assert "NUMBA_DISABLE_JIT is set" in caplog.text


def test_a_run_that_is_told_not_to_compile_touches_no_cache(cold):
    simmaster.train("cartpole.yaml", SHORT | {"run.compile": False})
    assert not cold.exists()


def test_the_cache_follows_every_file_of_the_kernels_and_is_not_beside_them(cold, tmp_path, monkeypatch):
    package = shutil.copytree(loading.Path(loading.__file__).parent, tmp_path / "package")
    monkeypatch.setattr(loading, "__file__", str(package / "loading.py"))
    before = cache_folder()
    (package / "layers.py").write_text("A function that other files' kernels call has changed.")
    cache_folder.cache_clear()
    assert cache_folder() != before
    assert cache_folder().parent == before.parent == cold


@pytest.mark.parametrize("damage", [lambda file: file.write_bytes(file.read_bytes()[:100]), loading.Path.unlink])
def test_a_damaged_cache_is_mended_by_the_compiler_and_not_by_the_run(damage, request):
    whole = cache_folder()
    request.getfixturevalue("cold")
    shutil.copytree(whole, cache_folder(), dirs_exist_ok=True)
    assert loading._is_cached(sorted(loading.FAMILIES["on_policy"]))
    damage(next(cache_folder().glob("*/images.*.nbc")))
    with closing(Kernels()) as kernels:
        assert not kernels.are_ready()
        kernels.wait()
        assert kernels.are_ready()
    assert loading._is_cached(sorted(loading.FAMILIES["on_policy"]))


def test_a_cache_that_cannot_be_written_is_replaced_by_a_private_one(cold):
    cold.write_text("a file, where the folder should be")
    assert cache_folder().is_dir()
    assert cache_folder().parent.stat().st_mode & 0o777 == 0o700


def test_blas_has_one_thread_until_the_last_of_overlapping_runs_ends():
    def threads():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        with closing(Kernels()) as outer:
            with closing(Kernels()) as inner:
                assert inner.are_ready()
                assert outer.are_ready()
            assert threads() == {1}
        assert threads() == {2}


@pytest.mark.slow
def test_a_deterministic_run_is_the_same_with_the_cache_cold_and_warm_and_waits_for_no_starved_compiler(cold):
    with closing(Kernels()) as of_another_run:
        assert not of_another_run.are_ready()
        wait_for(lambda: list(cold.rglob("*.nbi")), 60)
        psutil.Process(of_another_run._compiler.pid).suspend()
        for name in ("cold", "warm"):
            ran = command(
                "train", "--config", "cartpole.yaml", "run.deterministic=true", "run.steps=3000", f"run.dir={name}"
            )
            assert ("compiling" in ran.stderr) == (name == "cold")
    assert summary("cold")["weights_sha256"] == summary("warm")["weights_sha256"]
    assert paths_of("cold") == paths_of("warm") == ["kernels"]

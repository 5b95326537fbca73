from contextlib import closing
from pathlib import Path

from support import wait_for

from simmaster.launch import warm_pool


def test_an_idle_process_is_reused_unless_a_file_that_it_imported_has_changed(monkeypatch):
    def job(worker):
        import helper_of_mine

        Path(f"saw-{helper_of_mine.PAY}-{worker.kept}").touch()
        worker.kept = "kept"
        while not worker.should_return():
            pass

    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(warm_pool, "_RETURN_SECONDS", 60)
    with closing(warm_pool.WarmPool()) as pool:
        for pay, expected in ((1, "saw-1-None"), (None, "saw-1-kept"), (777, "saw-777-None")):
            if pay:
                Path("helper_of_mine.py").write_text(f"PAY = {pay}")
            process = pool.start("worker", job)
            wait_for(Path(expected).exists, 20)
            pool.release(process)


def test_a_worker_with_no_master_gives_up_in_the_end(monkeypatch):
    monkeypatch.setattr(warm_pool, "PATIENCE_SECONDS", 0.1)
    with closing(warm_pool.WarmPool().start("worker", lambda worker: None)) as process:
        assert process.wait(60)
        assert process.failure == "it has had no master for 0.1 s."

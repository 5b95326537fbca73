from simmaster.launch import allocator


def test_freed_memory_is_kept_until_the_last_of_several_runs_ends(monkeypatch):
    settings = []
    monkeypatch.setattr(allocator, "_set", lambda libc, options: settings.append(options))
    with allocator.freed_memory_kept():
        with allocator.freed_memory_kept():
            pass
        assert allocator._USUAL not in settings
    assert settings[-1:] in ([allocator._USUAL], [])  # Nothing is set without glibc.

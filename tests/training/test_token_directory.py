from helpers import train

from fg_dist.training.cache.disk import DiskTier


def test_deleting_token_cache_keeps_user_files(stage_flags, monkeypatch, tmp_path):
    tokens, fill = tmp_path / "tokens", DiskTier.fill_shards

    def fill_and_add_files(*args, **kwargs):
        fill(*args, **kwargs)
        (tokens / "notes.txt").write_text("user content")
        (tokens / "0123456789abcdef").mkdir()  # The stale cache of a previous job.

    monkeypatch.setattr(DiskTier, "fill_shards", fill_and_add_files)
    train("fusion", tmp_path, *stage_flags["fusion"], "--steps=1", "--token_cache=always")
    assert [path.name for path in tokens.iterdir()] == ["notes.txt"]

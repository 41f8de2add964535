import pytest

from surefit.watchdog.free_memory import free_memory

FIRST = "4:memory:/job", "memory/job", "memory.limit_in_bytes", "rss 1\ntotal_cache 600\ntotal_rss 300\n"
SECOND = "0::/job/step", "job", "memory.max", "anon 200\nfile 600\nshmem 100\nanon_thp 200\n"


@pytest.mark.parametrize(("line", "folder", "limit", "use"), [FIRST, SECOND])
def test_a_control_group_leaves_its_limit_less_what_it_cannot_give_up(tmp_path, line, folder, limit, use):
    group = f"sys/fs/cgroup/{folder}"
    for name, text in {"proc/self/cgroup": line, f"{group}/{limit}": "1000\n", f"{group}/memory.stat": use}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path) == 700

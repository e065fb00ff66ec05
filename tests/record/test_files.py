"""Tensor files, their names, and the patches that backends make."""

import threading
import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.names import file_name
from msprobe_core.dump.tensors import spool
from msprobe_core.dump.tensors.store import TensorStore, read_tensor
from msprobe_core.record.patching import patched


@given(st.text(st.characters(), max_size=300), st.text(max_size=3))
def test_any_row_has_a_file_name_of_its_own(row, more):
    name = file_name(row, ".pt")
    assert len(name.encode()) <= 255 and not set(name) & set("/\0\n")
    assert (name == file_name(row + more, ".pt")) == (not more)


def test_files_hold_the_values_of_their_moment_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_HALF", 1 << 20)
    failures, source = [], np.zeros((600, 600), np.float32)
    store = TensorStore(".pt", lambda *failure: failures.append(failure))
    store.begin_step(tmp_path)
    views = [source[:100], source.T[:300], source[:0], source, source[1, 1, ...]] * 12  # the whole does not fit
    tracemalloc.start()
    for number, view in enumerate(views):
        source.fill(number)
        store.save(str(number), view)
    store.drain()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not failures and peak < 3 << 20
    for number, view in enumerate(views):
        np.testing.assert_array_equal(read_tensor(tmp_path, f"{number}.pt"), np.full_like(view, number), strict=True)


def test_the_newest_concurrent_run_is_found_though_its_first_rank_lost_its_dump(tmp_path):
    files = {
        "step0/rank0/dump.json": '{"started": 1.0}',
        "concurrent/job7/step0/rank0/stack.json": "{}",
        "concurrent/job7/step0/rank1/dump.json": '{"started": 2.0}',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert [(place.rank, place.path.parts[-4]) for place in find_dumps(tmp_path)] == [(0, "job7"), (1, "job7")]


def test_patches_end_in_any_order():
    class Base:
        @classmethod
        def name(cls):
            return cls.__name__

    class Middle(Base):
        pass

    class Last(Middle):
        pass

    first, second = (patched(Middle, "name", lambda original, cls, mark=mark: original(cls) + mark) for mark in "12")
    first.__enter__(), second.__enter__()
    assert Last.name() == "Last12"
    first.__exit__(None, None, None)
    assert Last.name() == "Last2"
    second.__exit__(None, None, None)
    assert "name" not in vars(Middle)


def test_light_jobs_are_done_at_once_and_in_order_and_heavy_ones_behind():
    done, work = [], spool.Spool()
    for number in range(128):
        copy = work.copy(np.full(1 if number < 64 else 1 << 17, number))
        work.submit(lambda copy: done.append((copy[-1], threading.current_thread() is threading.main_thread())), copy)
    work.drain()
    assert [number for number, _ in done] == list(range(128))
    assert done[0][1] and not done[-1][1]

"""Comparisons that share an output folder."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from msprobe_core.workflow.result_folder import staging


def test_comparisons_at_the_same_time_all_survive_whole(tmp_path):
    all_have_begun = Barrier(4)

    def compare(name):
        with staging(tmp_path / "out", "") as stage:
            all_have_begun.wait(60)
            for file in ("verdict.json", "report.html", f"compare_result_rank0_{stage.stamp}.csv"):
                (stage.folder / file).write_text(name)
        return stage.stamp

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(compare, "abcd"))) == 4
    folders = [tmp_path / "out", *tmp_path.glob("out/earlier/*")]
    texts = ["".join(file.read_text() for file in folder.glob("*.*")) for folder in folders]
    assert sorted(texts) == ["aaa", "bbb", "ccc", "ddd"]

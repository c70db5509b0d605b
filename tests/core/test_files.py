import pytest

from robotstack.core import files
from robotstack.core.messages import RobotstackError


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path):
    files.write_text(tmp_path / "a", "old")
    with pytest.raises(KeyboardInterrupt), files.atomic_path(tmp_path / "a") as partial:
        partial.write_text("new")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_json_of_this_or_an_older_version_is_read(tmp_path):
    files.write_json(tmp_path / "a", "run", 2, {"task": "é"})
    assert (
        files.read_json(tmp_path / "a", "run", 2)
        == files.read_json(tmp_path / "a", "run", 3)
        == {"task": "é"}
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{"format": "robotstack.run", "format_version": 2}', "Upgrade"),
        (b'{"format": "robotstack.run"}', "no valid format version"),
        (b'{"format": "robotstack.study", "format_version": 1}', "not robotstack's run file"),
        (b"[]", "not robotstack's run file"),
        (b'{"format": "robo', "damaged"),
        (b"\xff\xfe", "damaged"),
        (b"[" * 100_000, "damaged"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_other_json_is_refused(tmp_path, content, words):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(RobotstackError, match=words):
        files.read_json(tmp_path / "a", "run", 1)


def test_a_log_cut_at_any_byte_keeps_its_whole_rows_and_can_go_on(tmp_path):
    log, rows = tmp_path / "log", [{"step": 1}, {"text": "é\n\u2028"}]
    assert files.read_jsonl(log) == []
    files.write_jsonl(log, rows)
    whole = log.read_bytes()
    for length in range(len(whole) + 1):
        log.write_bytes(whole[:length])
        kept = rows[: whole[:length].count(b"\n")]
        assert files.read_jsonl(log) == kept
        files.write_jsonl(log, kept)
        files.append_jsonl(log, {"step": 3})
        assert files.read_jsonl(log) == [*kept, {"step": 3}]


def test_an_output_folder_is_new_empty_or_the_same_job(tmp_path):
    def check(folder, seed):
        files.check_output(folder, "run.json", "run", 1, {"seed": seed})

    check(tmp_path / "new", 0)
    assert not (tmp_path / "new").exists()
    (tmp_path / ".DS_Store").touch()
    check(tmp_path, 0)
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(RobotstackError, match="other files, such as thesis"):
        check(tmp_path, 0)
    with pytest.raises(RobotstackError, match="is a file"):
        check(tmp_path / "thesis.tex", 0)
    files.write_json(tmp_path / "run.json", "run", 1, {"seed": 0, "step": 5})
    check(tmp_path, 0)
    with pytest.raises(RobotstackError, match="another run: seed is 0 there and 1 here"):
        check(tmp_path, 1)


@pytest.mark.parametrize(("stored", "rtc"), [({}, True), ({"rtc": None}, True), ({"rtc": False}, False)])
def test_a_released_job_continues_only_with_the_real_time_chunking_that_it_had(tmp_path, stored, rtc):
    def check(rtc):
        execution = {"rtc": rtc, "watch": False}
        files.check_output(tmp_path, "job.json", "job", 1, {"settings": {"execution": execution}})

    files.write_json(tmp_path / "job.json", "job", 1, {"settings": {"execution": stored}})
    check(rtc)
    with pytest.raises(RobotstackError, match=f"rtc is {rtc} there"):
        check(not rtc)


@pytest.mark.parametrize(
    ("kind", "stored", "wanted"),
    [
        ("evaluation", {"scene": {}}, {"end_early": False}),
        ("evaluation", {"scene": {}, "end_early": None}, {"end_early": False}),
        ("trial", {"design": {}}, {"design": {"sequential": False}}),
        ("trial", {"design": {"sequential": None}}, {"design": {"sequential": False}}),
    ],
)
def test_a_switch_that_a_release_left_unset_is_off(tmp_path, kind, stored, wanted):
    files.write_json(tmp_path / "plan.json", kind, 1, stored)
    assert files.read_json(tmp_path / "plan.json", kind, 1).items() >= wanted.items()


def test_one_writer_at_a_time_and_only_it_clears_leftovers(tmp_path):
    partial = files.partial_path(tmp_path / "a")
    with files.exclusive_folder(tmp_path):
        partial.touch()
        with pytest.raises(RobotstackError, match="Another robotstack"), files.exclusive_folder(tmp_path):
            pass
        assert partial.exists()
    with files.exclusive_folder(tmp_path):
        assert not partial.exists()

"""`data select`, `data merge` and `data show`."""

import pytest

from robotstack.data.dataset import episode_path
from robotstack.data.episode import EpisodeInfo
from tests.browser import look_at
from tests.commands import call, contents, refusal
from tests.data.aloha_files import write_folder
from tests.data.recordings import save, transitions

TASK = "</p><script>alert(1)</script> & é"


@pytest.fixture
def data(tmp_path):
    """Episodes 0, 1, 2 and 10. The second failed, and the third is cut short."""
    for number in (0, 1, 10):
        info = EpisodeInfo(success=number != 1, notes={"task": TASK})
        save(
            episode_path(tmp_path / "data", number),
            transitions(seed=number, cameras=("top", "side")),
            info=info,
        )
    episode_path(tmp_path / "data", 2).write_bytes(episode_path(tmp_path / "data", 0).read_bytes()[:900])
    return tmp_path / "data"


def held(folder, numbers):
    return [episode_path(folder, number).read_bytes() for number in numbers]


@pytest.mark.parametrize(
    ("flags", "numbers"),
    [
        (["--drop", 2], [0, 1, 10]),
        (["--keep", "10,", "0-1", "--drop-failed"], [0, 10]),
        (["--keep", "3-99"], [10]),
    ],
)
def test_select_copies_and_numbers_from_zero(data, tmp_path, flags, numbers):
    before = contents(data)
    assert call("data", "select", data, "--out", tmp_path / "out", *flags) == 0
    assert held(tmp_path / "out", range(len(numbers))) == held(data, numbers) and contents(data) == before
    assert len(list(tmp_path.glob("out/*.hdf5"))) == len(numbers)


def test_select_refuses_what_names_nothing(data, tmp_path, capsys):
    command = ["data", "select", data, "--out", tmp_path / "out"]
    assert "'7' names no episode" in refusal(capsys, *command, "--drop", 7)
    assert "leaves no episode" in refusal(capsys, *command, "--drop", "0-10")
    assert "episode_2.hdf5 is damaged" in refusal(capsys, *command)
    assert not (tmp_path / "out").exists()


def test_merge_keeps_the_order_and_refuses_unlike_folders(tmp_path, capsys):
    one, two = write_folder(tmp_path / "1", "aloha1", 2), write_folder(tmp_path / "2", "aloha1", 1, rows=9)
    assert call("data", "merge", two, one, "--out", tmp_path / "out") == 0
    assert held(tmp_path / "out", range(3)) == held(two, [0]) + held(one, [0, 1])
    other = write_folder(tmp_path / "3", "act_sim", 1)
    assert "cameras" in refusal(capsys, "data", "merge", one, other, "--out", tmp_path / "mixed")


def test_the_page_plays_each_episode_and_keeps_text_as_text(data, tmp_path):
    assert call("data", "show", data) == 0
    seen = look_at(tmp_path / "data.html", tmp_path)
    assert seen["videos"] == [2 * 240] * 3 and len(seen["images"]) == 3 and all(seen["images"])
    assert f"{TASK}: failure" in seen["text"] and "episode_2.hdf5 is damaged" in seen["text"]
    assert not (seen["scripts"] or seen["outside"] or seen["overflows"])


def test_show_writes_a_rerun_file_and_overwrites_no_one_s_page(data, tmp_path, capsys):
    assert call("data", "show", data, "--episodes", 0, 1, "--view", tmp_path / "view.rrd") == 0
    assert b"cameras/side" in (tmp_path / "view.rrd").read_bytes()
    (tmp_path / "data.html").write_text("mine")
    assert "not one of our pages" in refusal(capsys, "data", "show", data)

"""`data select`, `data merge` and `data show`."""

import pytest

from robotstack.data.dataset import episode_path, open_episode
from robotstack.data.episode import EpisodeInfo
from robotstack.datatools import show
from tests.browser import look_at
from tests.commands import call, contents, follow, refusal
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


USING_THE_PAGE = """
  const press = (key) => document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  const arrive = () => dispatchEvent(new Event("hashchange"));  // which the browser would do only later
  const visible = (selector) => all(selector).filter((part) => part.checkVisibility());
  const overview = [document.body.innerText, visible(".card").length, visible("#together polyline").length];
  all(".card[data-number='10'] a")[0].click();
  arrive();
  const [video, ...others] = visible("video"), plot = visible(".panels svg")[2];
  const { left, width } = plot.getBoundingClientRect();
  plot.dispatchEvent(new PointerEvent("pointerdown", { buttons: 1, clientX: left + (width * 6) / 11 }));
  const sought = video.currentTime;
  video.currentTime = 0.25;
  video.dispatchEvent(new Event("timeupdate"));
  const cursors = visible(".cursor").map((line) => line.x1.baseVal.value);
  const caption = plot.previousSibling.innerText.split("\\n");
  press("ArrowLeft");
  arrive();
  press("d");
  return { overview, sought, cursors, caption, others: others.length, command: all("#command")[0].innerText };
"""


def test_the_page_opens_on_an_overview_ties_plots_to_videos_and_drops_what_is_marked(data, tmp_path):
    data = data.rename(tmp_path / "it's <b>$data")
    assert call("data", "show", data, "--out", tmp_path / "shown.html") == 0
    seen = look_at(tmp_path / "shown.html", tmp_path, USING_THE_PAGE)
    done = seen["done"]
    overview, cards, curves = done["overview"]
    assert (cards, curves) == (4, 3) and "episode_2.hdf5 is damaged" in overview and "failed" in overview
    assert seen["videos"] == [2 * 240] * 3 and len(seen["images"]) == 3 and all(seen["images"])
    # The video has every fifth row, ten times a second. Row 6 is in its second frame, and row 10 its third.
    assert done["others"] == 0 and 0.1 <= done["sought"] < 0.2 and done["cursors"] == [10] * 15
    episode = open_episode(episode_path(data, 10))
    name, action, joint = done["caption"]
    assert name == "left_elbow"
    assert [float(action), float(joint)] == pytest.approx(
        [episode.applied_action[10, 2], episode.qpos[10, 2]], abs=1e-3
    )
    assert f"{TASK}: failure" in seen["text"] and not (seen["outside"] or seen["overflows"])
    follow(done["command"])
    kept = data.with_name(f"{data.name}_kept")
    assert [path.read_bytes() for path in sorted(kept.glob("*.hdf5"))] == held(data, [0, 10])


def test_a_page_shows_all_of_many_episodes_and_films_the_first(data, tmp_path, monkeypatch):
    monkeypatch.setattr(show, "MAX_VIDEOS", 2)
    page = show.show_page(data).read_text()
    assert (page.count('class="card"'), page.count("<video")) == (4, 1) and "--episodes 10<" in page


def test_show_writes_a_rerun_file_and_overwrites_no_one_s_page(data, tmp_path, capsys):
    assert call("data", "show", data, "--episodes", 0, 1, "--view", tmp_path / "view.rrd") == 0
    assert b"cameras/side" in (tmp_path / "view.rrd").read_bytes()
    (tmp_path / "data.html").write_text("mine")
    assert "not one of our pages" in refusal(capsys, "data", "show", data)

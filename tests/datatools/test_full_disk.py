"""Every command that writes data, on a disk that fills up."""

import pytest

import robotstack as rs
from robotstack.core.files import exclusive_folder
from tests.commands import call, refusal
from tests.data.aloha_files import write_folder
from tests.datatools.full_disk import full_at

COMMANDS = {
    "raw": ["convert", "IN", "OUT", "--to", "aloha"],
    "jpeg": ["convert", "IN", "OUT", "--to", "aloha", "--jpeg"],
    "lerobot": ["convert", "IN", "OUT", "--to", "lerobot"],
    "robotstack": ["convert", "IN", "OUT"],
    "select": ["select", "IN", "--out", "OUT"],
    "merge": ["merge", "IN", "--out", "OUT"],
    "page": ["show", "IN", "--out", "OUT/page.html"],
    "rerun": ["show", "IN", "--view", "OUT/view.rrd"],
}


def words(name, source, out):
    return ["data", *(word.replace("OUT", str(out)) if word != "IN" else source for word in COMMANDS[name])]


@pytest.mark.parametrize("name", COMMANDS)
def test_one_message_and_nothing_partial(name, tmp_path, capsys):
    source = write_folder(tmp_path / "in", "act_sim", 1)
    assert call(*words(name, source, tmp_path / "whole")) == 0
    largest = max(path.stat().st_size for path in (tmp_path / "whole").rglob("*") if path.is_file())
    for share in [0.5] if name == "page" else [0.05, 0.5, 0.9]:  # drawing is slow
        with full_at(int(largest * share)):
            message = refusal(capsys, *words(name, source, tmp_path / "out"))
        assert "Cannot write" in message and "File too large" in message
        assert [path.name for path in (tmp_path / "out").glob("*")] in (
            [],
            [".lock", ".unfinished"],
            [".unfinished", ".lock"],
        )
    assert call(*words(name, source, tmp_path / "out")) == 0
    if name not in ("page", "rerun"):
        assert len(rs.open_dataset(tmp_path / "out")[0]) == 12


def test_a_folder_has_one_writer(tmp_path, capsys):
    source = write_folder(tmp_path / "in", "act_sim", 1)
    with exclusive_folder(tmp_path / "out"):
        assert "Another robotstack process" in refusal(capsys, "data", "convert", source, tmp_path / "out")

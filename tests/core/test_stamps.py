"""What counts as a change to a plug-in's code, or to a file."""

import sys

import pytest

from robotstack.core.stamps import code_stamp, file_stamps

FILES = {
    "lab.py": "import numpy, robotstack\nimport helper\nFACTORY = 'late.nets:make'\n",
    "helper.py": "def width():\n    from parts import inner\n    return 4\n",
    "parts/__init__.py": "raise SystemExit('this must not be imported')\n",
    "parts/inner.py": "from ..nowhere import x\nfrom .sibling import y\n",
    "parts/sibling.py": "y = 1\n",
    "parts/unused.py": "",
    "late/nets.py": "make = 1\n",
    "other.py": "",
}


@pytest.mark.parametrize("edited", FILES)
def test_code_counts_if_the_plug_in_can_reach_it(edited, tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    before = code_stamp([str(tmp_path / "lab.py")])
    assert code_stamp(["lab"]) == before
    (tmp_path / edited).write_text(f"# A comment is no change.\n\n{FILES[edited]}")
    assert code_stamp(["lab"]) == before
    (tmp_path / edited).write_text(f"{FILES[edited]}WIDTH = 32\n")
    assert (code_stamp(["lab"]) == before) == (edited in ("parts/unused.py", "other.py"))
    assert not {"lab", "helper", "parts", "late"} & set(sys.modules)


def test_a_folder_is_told_by_its_content_wherever_it_lies(tmp_path):
    (picture := tmp_path / "a/cats/1.png").parent.mkdir(parents=True)
    picture.write_bytes(b"one")
    stamps = [file_stamps("it", tmp_path / "a")]
    picture.write_bytes(b"two")
    stamps.append(file_stamps("it", tmp_path / "a"))
    picture.parent.rename(tmp_path / "a/dogs")
    stamps.append(file_stamps("it", tmp_path / "a"))
    assert len({each["it"] for each in stamps}) == 3
    assert file_stamps("it", (tmp_path / "a").rename(tmp_path / "b")) == stamps[-1]
    assert file_stamps("it", tmp_path / "a") == {}

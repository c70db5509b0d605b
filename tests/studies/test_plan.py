from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from robotstack.core.files import exclusive_folder
from robotstack.core.messages import RobotstackError
from robotstack.core.stamps import digest
from robotstack.studies.config import read_study
from robotstack.studies.jobs import StudyFolder
from robotstack.studies.plan import Plan
from robotstack.studies.preview import disk_needs, time_left
from tests.commands import call, refusal

SMALL = """
encoders = ["resnet18", "r3m"]
seeds = [0, 1]

[[grid]]
tasks = ["metaworld/hammer"]
demos = [5, 10]
shifts = ["darker"]
"""


def plan(folder, text):
    (folder / "study.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    return Plan(read_study(folder / "study.toml"))


# Encoders, policies an encoder, and evaluations a policy.
PAPERS = {
    "hu_bc": (14, 21 * 6 * 3, 1),
    "hu_rl": (14, 21 * 6, 1),
    "hu_rot": (14, 21 * 3, 1),
    "hu_small": (3, 84, 1),
    "burns": (15, 60, 11),
    "burns_finetune": (15, 30, 11),
    "screwdriver": (2, 3, 2),
    "burns_small": (4, 1, 11),
    "burns_medium": (5, 9, 4),
    "burns_strengths": (6, 54, 10),
    "quick": (2, 4, 3),
}
TREATED = SMALL + 'treatments = ["augmented", "hardened", "augmented+hardened"]\ntreated_encoders = ["r3m"]\n'


@pytest.mark.parametrize("path", sorted(Path("sim").glob("*.toml")), ids=str)
def test_a_study_file_has_its_paper_s_counts(path):
    encoders, policies, evaluations = PAPERS[path.stem]
    counts = Counter(job.kind for job in Plan(read_study(path)).jobs.values())
    assert counts["train"] == encoders * policies
    assert counts["evaluate"] == (encoders * policies + counts["harden"]) * evaluations


def test_shared_work_is_planned_once_and_heads_are_batched(tmp_path):
    jobs = plan(tmp_path, SMALL).jobs.values()
    assert Counter(job.kind for job in jobs) == {"record": 1, "encode": 2, "train": 8, "evaluate": 16}
    assert len({job.batch for job in jobs if job.kind == "train"}) == 2
    assert len({job.batch for job in jobs if job.kind == "evaluate"}) == 2
    tuned = plan(tmp_path, SMALL + "train = { finetune = true }").jobs.values()
    assert all(len({job.batch for job in tuned if job.kind == kind}) == 8 for kind in ("train", "evaluate"))


def test_own_starts_differ_by_seed_and_condition_and_never_by_encoder(tmp_path):
    found, first_seeds = plan(tmp_path, SMALL + "own_starts = true"), {}
    for policy in found.policies.values():
        for condition, job in policy.evaluations.items():
            first_seeds.setdefault((policy.seed, condition), set()).add(found.jobs[job].settings["seed"])
    assert [len(own) for own in first_seeds.values()] == [1] * 4
    assert min(np.diff(sorted(set.union(*first_seeds.values())))) > 1000
    assert len(set.union(*first_seeds.values())) == 4


@pytest.mark.parametrize(
    ("old", "new", "added"),
    [
        ("[0, 1]", "[2, 0, 1]", {"train": 4, "evaluate": 8}),
        ('"r3m"', '"vip", "r3m"', {"encode": 1, "train": 4, "evaluate": 8}),
        ('"darker"', '"darker", "brighter"', {"evaluate": 8}),
        ("[5, 10]", "[5, 10, 20]", {"record": 1, "encode": 2, "train": 4, "evaluate": 8}),
        ("seeds", 'name = "Another"\nseeds', {}),
        ("seeds", "race = true\nseeds", {}),
        ("shifts", 'treatments = ["hardened"]\nshifts', {"harden": 8, "evaluate": 16}),
        (SMALL, TREATED, {"encode": 1, "train": 4, "harden": 8, "evaluate": 24}),
        ("shifts", "train = { lr = 0.1 }\nshifts", {"train": 8, "evaluate": 16}),
    ],
)
def test_a_job_s_identity_comes_from_its_inputs(tmp_path, old, new, added):
    before, after = (plan(tmp_path, text).jobs for text in (SMALL, SMALL.replace(old, new)))
    assert Counter(job.kind for key, job in after.items() if key not in before) == added


def test_jobs_have_the_ids_under_which_the_last_release_stored_them(tmp_path):
    found = plan(tmp_path, "race = true" + TREATED + 'preset = "recommended"\n[[probe]]\nkind = "state"')
    assert digest(list(found.jobs), list(found.rounds)) == "8dad1f857f7af1fa"


def test_the_time_that_is_left_comes_from_finished_jobs_of_the_same_kind(tmp_path):
    found = plan(tmp_path, "resources = { gpus = 0 }" + SMALL)
    first, second, *_ = (job for job in found.jobs.values() if job.kind == "train")
    left = [job for job in found.jobs.values() if job not in (first, second)]
    said = time_left(found, left, {first.id: {"seconds": 60}, second.id: {"seconds": 180}}, workers=2)
    assert "roughly 6 min more" in said and "none has finished: record, encode, evaluate." in said


def test_shards_cover_the_plan_and_share_only_preparation(tmp_path):
    whole = plan(tmp_path, SMALL + 'treatments = ["hardened"]\n[[probe]]\nkind = "state"')
    shards = [whole.shard(f"{index}/3") for index in range(3)]
    counts = Counter(job.id for shard in shards for job in shard)
    assert counts.keys() == whole.jobs.keys()
    assert {whole.jobs[key].kind for key, count in counts.items() if count > 1} == {"record"}
    assert all({need for job in shard for need in job.needs} <= {job.id for job in shard} for shard in shards)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("r3m", "r3n", "Did you mean 'r3m'"),
        ("hammer", "hamer", "Did you mean 'metaworld/hammer'"),
        ("darker", "wood2", "shift 'wood2'"),
        ("[0, 1]", "[]", "seeds is an empty list"),
        ("[0, 1]", "[1, 1]", "twice"),
        ("[0, 1]", str(list(range(6000))), "limit is 20,000"),
        ("demos", 'protocol = "act"\ndemos', "Choose from: hu, burns"),
        ("demos", 'cameras = ["corner9"]\ndemos', "camera 'corner9'"),
        ("demos", "train = { stepz = 1 }\ndemos", "Did you mean 'steps'"),
        ("demos", "train = { seed = 1 }\ndemos", "Use seeds"),
        ("demos", 'treatments = ["harden"]\ndemos', "hardened"),
        ("demos", 'treated_encoders = ["r3m"]\ndemos', "needs treatments"),
        ("demos", 'treatments = ["hardened"]\ntreated_encoders = ["vip"]\ndemos', "treated_encoders 'vip'"),
        ("demos", "hardening = { steps = 20 }\ndemos", "No policy is hardened"),
        ("demos", 'treatments = ["hardened"]\nhardening = { stepz = 20 }\ndemos', "Did you mean 'steps'"),
        ("demos", 'treatments = ["augmented"]\ntrain = { augment = true }\ndemos', "sets train.augment"),
        ("demos = [5, 10]", 'method = "drqv2"\ntreatments = ["hardened"]', "takes none"),
        ("demos = [5, 10]", "", "numbers of demonstrations"),
        ("shifts", "shift", "Did you mean 'grid.shifts'"),
        ('"darker"]', '"darker"]\n[[probe]]\nkind = "knn"', "image-net.org"),
        ('"darker"]', '"darker"]\n[[probe]]\nkind = "state"\nepoch = 3', "Did you mean 'epochs'"),
        ("metaworld/hammer", "dmc/cartpole_swingup", "no scripted expert"),
    ],
    ids=lambda value: value[:20],
)
def test_the_whole_file_is_checked_before_anything_is_written(tmp_path, capsys, old, new, message):
    (tmp_path / "study.toml").write_text(SMALL.replace(old, new))
    assert message in refusal(capsys, "study", tmp_path / "study.toml", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_dry_run_lists_jobs_and_disk(tmp_path, capsys):
    (tmp_path / "study.toml").write_text(
        SMALL + 'image_size = [32, 32]\n[[probe]]\nkind = "knn"\ndata = "nowhere"'
    )
    assert call("study", tmp_path / "study.toml", "--dry-run", "--out", tmp_path / "out") == 0
    printed = capsys.readouterr()
    assert printed.out.count("to do") == 29 and "encoder: 4. Evaluations a policy: 2." in printed.out
    assert "Disk: about 0.3 GB" in printed.out and "image-net.org" in printed.err
    assert "Time: unknown until" in printed.out
    assert "too small to decide: no difference" in printed.out and not (tmp_path / "out").exists()
    assert "--ray" in refusal(
        capsys, "study", tmp_path / "study.toml", "--dry-run", "--race", "--shard", "0/2"
    )
    assert "0/4" in refusal(capsys, "study", tmp_path / "study.toml", "--dry-run", "--shard", "4/4")


def test_shards_of_one_study_share_a_folder_and_another_study_waits(tmp_path, capsys):
    folder = StudyFolder(tmp_path / "out")
    ours, wider = (plan(tmp_path, text).manifest() for text in (SMALL, SMALL.replace("[0, 1]", "[0, 1, 2]")))
    with folder.claim(ours):
        with folder.claim(ours):
            pass
        with pytest.raises(RobotstackError, match="is running in"), folder.claim(wider):
            pass
        assert folder.manifest() == ours
    with folder.claim(wider):
        assert folder.manifest() == wider
    with exclusive_folder(tmp_path / "busy"):
        with (
            pytest.raises(RobotstackError, match="is writing to"),
            StudyFolder(tmp_path / "busy").claim(ours),
        ):
            pass
        assert "is writing to" in refusal(capsys, "demo", "--out", tmp_path / "busy")


def test_the_disk_of_a_bc_on_tokens_counts_its_grid(tmp_path):
    def features(preset):
        found = plan(tmp_path, SMALL + f'preset = "{preset}"')
        return disk_needs(found, found.check(), list(found.jobs.values()))["features"]

    assert features("recommended") == 98 * features("hu")  # 14 x 14 tokens in half precision, at most

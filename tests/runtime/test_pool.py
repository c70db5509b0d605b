import pytest

from robotstack.core.messages import RobotstackError
from robotstack.runtime.pool import Pool
from tests.runtime.jobs import Chatty, die, imports_torch


@pytest.fixture(scope="module")
def pool():
    with Pool(2) as pool:
        yield pool


@pytest.mark.parametrize("batched", [False, True])
def test_each_job_gets_its_own_answers_and_results_keep_their_order(pool, batched):
    jobs = [Chatty(0, 3, pause=0.1), Chatty(1, 1), Chatty(2, 0), Chatty(3, 2)]
    results = pool.run(jobs, lambda questions: [10 * name + n for name, n in questions], batched=batched)
    assert list(results) == [[0, 1, 2], [10], [], [30, 31]]


def test_a_batch_does_not_depend_on_timing(pool):
    def batches(slow):
        seen = []
        jobs = [Chatty(name, 3 - name % 2, pause=0.05 * (name == slow)) for name in range(4)]
        list(pool.run(jobs, lambda questions: seen.append(questions) or questions, batched=True))
        return seen

    assert batches(0) == batches(1) == batches(2) and max(map(len, batches(0))) == 2


def test_workers_load_no_torch(pool):
    assert pool.call(imports_torch) is False


def test_a_dead_worker_is_named_and_the_pool_recovers(pool):
    with pytest.raises(RobotstackError, match="simulator process died with status 9"):
        list(pool.run([Chatty(0, 50), die], lambda questions: questions, batched=True))
    assert pool.call(Chatty(7, 1), lambda questions: questions) == [(7, 0)]

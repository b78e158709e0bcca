import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.runs.support import disk_fails, folders, resumed, state_of
from xla_dcp import CheckpointError, CheckpointManager, CheckpointWarning


@pytest.fixture
def earlier_calls():
    calls = []
    original = signal.signal(signal.SIGTERM, lambda number, _: calls.append(number))
    yield calls
    signal.signal(signal.SIGTERM, original)


def test_sigterm_commits_the_next_step(run):
    with CheckpointManager(run) as manager:
        assert not manager.save(1, state_of(1))
        signal.raise_signal(signal.SIGTERM)
        assert not manager.preempted
        assert manager.save(2, state_of(2))
        assert manager.preempted and (run / "2" / ".metadata").exists()
        assert not manager.save(3, state_of(3))
        assert manager.save_if_preempted(3, state_of(3))
    assert resumed(run) == 2


def test_an_earlier_handler_is_chained_and_put_back(run, earlier_calls):
    earlier = signal.getsignal(signal.SIGTERM)
    with CheckpointManager(run) as manager:
        assert not manager.save_if_preempted(1, state_of(1))
        signal.raise_signal(signal.SIGTERM)
        assert manager.save_if_preempted(1, state_of(1))
    assert (earlier_calls, signal.getsignal(signal.SIGTERM)) == ([signal.SIGTERM], earlier)


def test_two_managers_both_hear_it_and_close_in_any_order(run, earlier_calls):
    earlier = signal.getsignal(signal.SIGTERM)
    managers = [CheckpointManager(run / name) for name in "ab"]
    signal.raise_signal(signal.SIGTERM)
    for manager in managers:
        assert manager.save(1, state_of(1))
        manager.close()
    assert (len(earlier_calls), signal.getsignal(signal.SIGTERM)) == (1, earlier)


def test_a_later_handler_is_left_in_place(run, earlier_calls):
    with CheckpointManager(run):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_IGN


def test_off_the_main_thread(run, earlier_calls):
    with ThreadPoolExecutor(1) as pool:
        with pytest.warns(CheckpointWarning, match="main thread"):
            pool.submit(CheckpointManager, run).result().close()
        pool.submit(CheckpointManager, run, handle_sigterm=False).result().close()
        pool.submit(CheckpointManager(run).close).result()
    signal.raise_signal(signal.SIGTERM)
    assert len(earlier_calls) == 1


def test_a_signal_that_no_step_follows_is_logged(run, caplog):
    with CheckpointManager(run) as manager:
        signal.raise_signal(signal.SIGTERM)
    assert not manager.preempted
    assert "SIGTERM came too late" in caplog.text


def test_an_earlier_failure_does_not_cost_the_last_save(run):
    with CheckpointManager(run, every=10) as manager:
        with disk_fails(lambda number, _: number == 0), pytest.raises(CheckpointError):
            manager.save(10, state_of(10))
            signal.raise_signal(signal.SIGTERM)
            manager.save(11, state_of(11))
        assert manager.preempted
    assert folders(run) == [11]


def test_a_failed_last_save_is_tried_again(run):
    with CheckpointManager(run) as manager:
        signal.raise_signal(signal.SIGTERM)
        with disk_fails(), pytest.raises(CheckpointError):
            manager.save(1, state_of(1))
        assert not manager.preempted
        assert manager.save(2, state_of(2)) and manager.preempted


def terminate_a_fork(_, run):
    with CheckpointManager(run):
        if (pid := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_sigterm_still_ends_a_forked_worker(workers, run):
    assert workers.run(1, terminate_a_fork, run, group=False) == [-signal.SIGTERM]

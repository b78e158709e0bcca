import math
import subprocess
import sys

import pytest
import torch

import xla_dcp
from tests.runs.support import DAMAGE, contents, fill_run, folders, prune, state_of, steps_in
from tests.support.servers import ROOT
from xla_dcp.format.commit import data_file_name
from xla_dcp.manager.notes import Notes
from xla_dcp.manager.pruning import Pruned, remove
from xla_dcp.manager.retention import Retention
from xla_dcp.manager.steps import StepInfo, resumable, survey
from xla_dcp.stores.base import StorageError
from xla_dcp.stores.uris import open_store

LOSSES = {1: 5.0, 2: math.nan, 3: 1.0, 4: 9.0, 5: 1.0, 6: 4.0, 7: 3.0}


def info(step, sequence, abandoned=False, state="complete", **metrics):
    return StepInfo(step, state, abandoned=abandoned, notes=Notes(sequence, metrics))


def kept(policy, steps):
    return [own.step for own in steps if own not in policy.expired(steps)]


def dead_attempt(folder):
    folder.mkdir(exist_ok=True)
    (path := folder / data_file_name(f"{int(folder.name):016x}", 0, 0)).write_bytes(b"half")
    (folder / f".metadata.{int(folder.name):016x}.pending").touch()
    return path


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"keep": None}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep": 2}, [6, 7]),
        ({"keep": 1, "keep_every": 3}, [3, 6, 7]),
        ({"keep": 1, "keep_best": "loss"}, [3, 7]),
        ({"keep": 1, "keep_best": "loss", "best_mode": "max"}, [4, 7]),
        ({"keep": 1, "keep_best": "other"}, [7]),
        ({"keep": 1, "keep_best": "loss", "keep_best_count": 3}, [3, 5, 7]),
        ({"keep": 1, "keep_best": "loss", "keep_best_count": 2, "best_mode": "max"}, [1, 4, 7]),
        ({"keep": 2, "keep_every": 5, "keep_best": "loss"}, [3, 5, 6, 7]),
    ],
)
def test_rules_combine(rules, expected):
    steps = [info(step, step, loss=loss) for step, loss in LOSSES.items()]
    assert kept(Retention.of(**rules), steps) == expected


def test_the_last_finite_step_stays_though_another_metric_never_is():
    losses = {1: 2, 2: 1, 3: math.inf, 4: math.nan}
    steps = [info(step, step, loss=loss, unused=math.nan) for step, loss in losses.items()]
    assert kept(Retention(last=1), steps) == [2, 4]


def test_abandoned_steps_take_no_good_steps_place():
    steps = [info(10, 1, loss=5), info(11, 4, loss=3), info(12, 5, loss=4), info(13, 6, loss=6)]
    steps += [info(20, 2, True, loss=1), info(30, 3, True, loss=2)]
    assert kept(Retention.of(1, keep_best="loss"), steps) == [11, 13, 20]


def test_damaged_and_stock_steps_neither_count_nor_go():
    steps = [info(1, 0, state="stock"), info(2, 1), info(3, 2), info(4, 3, state="damaged")]
    assert kept(Retention(last=1), steps) == [1, 3, 4]


@pytest.mark.parametrize("damage", [name for name in DAMAGE if name != "flipped tensor"])
def test_listing_finds_damage_and_prune_spares_it(run, damage):
    fill_run(run, [1, 2, 3])
    DAMAGE[damage](run / "3")
    last = steps_in(run)[-1]
    assert (last.state, str(run / "3") in last.problem) == ("damaged", True)
    prune(run, "--keep", 1)
    assert folders(run) == [2, 3]


def test_prune_reports_what_it_removes_and_leaves_other_files(run):
    fill_run(run, [10, 20, 30])
    dead, running = dead_attempt(run / "15"), dead_attempt(run / "40")
    overwriting = dead_attempt(run / "30")
    (run / "5").mkdir()
    others = [run / "notes.txt", run / "10" / "plot.png", run / "7" / "log", run / "010" / "x"]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    before = contents(run)
    plan = prune(run, "--keep", 1, "--dry-run")
    assert contents(run) == before
    assert (plan["steps"], plan["leftovers"]) == ([10, 20], [5, 15])
    assert prune(run, "--keep", 1) == {**plan, "dry_run": False} and not dead.exists()
    assert [(own.step, own.state) for own in steps_in(run)] == [
        (30, "complete"),
        (40, "incomplete"),
    ]
    assert all(path.exists() for path in [*others, running, overwriting])
    assert prune(run, "--unfinished")["leftovers"] == [30, 40]
    assert not running.exists() and not overwriting.exists()


def test_a_step_saved_again_since_the_listing_is_spared(run):
    fill_run(run, [1, 2])
    plan = Pruned(Retention(last=1).expired(steps_in(run)))
    xla_dcp.save(state_of(1), run / "1")
    assert len(plan.steps) == 1 and remove(open_store(run), plan, {}).steps == []
    assert folders(run) == [1, 2]


def test_a_second_listing_reads_only_new_indexes(gcs):
    fill_run(gcs.uri, [1, 2, 3], storage_options=gcs.options)
    earlier = survey(gcs.store())
    fill_run(gcs.uri, [3], storage_options=gcs.options)
    gcs.server.reset_counts()
    again = survey(gcs.store(), earlier)
    assert gcs.server.counts["download"] == 1
    assert again == survey(gcs.store()) != earlier


def test_an_outage_is_not_damage(gcs):
    fill_run(gcs.uri, [1], storage_options=gcs.options)
    gcs.server.fail("403", None, kind="download")
    with pytest.raises(StorageError):
        resumable(survey(gcs.store()).steps)


def test_listing_and_pruning_do_not_import_torch():
    code = (
        "import sys, xla_dcp.cli.runs; xla_dcp.Run('.').steps(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.call([sys.executable, "-c", code], cwd=ROOT) == 0


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("same_weights", [False, True])
def test_a_step_that_is_saved_again_keeps_the_metrics_of_its_weights(run, restarts, same_weights):
    def state(seed, **values):
        weights = state_of(seed)["weights"]
        return {"weights": weights, "tied": weights["a"], "empty": torch.ones(0), **values}

    options = {"every": 1, "keep": None, "keep_best": "loss"}
    manager = xla_dcp.CheckpointManager(run, **options)
    manager.save(3, state(3, batches=0), metrics={"loss": 1, "rate": 1})
    manager.wait()
    xla_dcp.Run(run).add_metrics(3, {"error": math.inf})
    if restarts:
        manager.close()
        manager = xla_dcp.CheckpointManager(run, **options)
        manager.restore(state(0, batches=0))
    with manager:
        for batches in (1, 2):
            manager.save(3, state(3 if same_weights else 4, batches=batches), metrics={"rate": 2})
    carried = {"loss": 1, "error": math.inf} if same_weights else {}
    assert xla_dcp.Run(run).metrics(3) == {**carried, "rate": 2}


@pytest.mark.parametrize(
    ("keep", "count", "expected"),
    [(1, 1, [3, 7]), (2, 1, [3, 7]), (3, 1, [3, 6, 7]), (3, 2, [3, 5, 7]), (4, 3, [3, 5, 6, 7])],
)
def test_the_best_steps_may_count_towards_keep(tmp_path, keep, count, expected):
    rules = {"keep": keep, "keep_best": "loss", "keep_best_count": count}
    with xla_dcp.CheckpointManager(tmp_path, every=1, keep_includes_best=True, **rules) as manager:
        for step, loss in LOSSES.items():
            manager.save(step, state_of(step), metrics={"loss": loss})
        assert manager.steps() == expected

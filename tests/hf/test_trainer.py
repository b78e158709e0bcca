"""The Trainer on one CPU rank. The oracles are transformers' own Trainer, and a run left alone."""

import os
import shutil
import signal

import pytest
import torch

import xla_dcp
from tests.hf.trainer_ranks import cpu_ranks, on_ranks, run_on  # noqa: F401
from xla_dcp import CheckpointError, CheckpointWarning, StateMismatchError

slow = pytest.mark.slow


def steps(folder):
    return xla_dcp.Run(folder / "_checkpoints").steps()


def stock_steps(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


def scored(scores):
    """A `compute_metrics` that gives these in turn."""
    left = iter(scores)
    return lambda _: {"score": next(left)}


BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
}


@on_ranks(1)
def test_it_trains_as_the_stock_trainer_does_and_resumes_exactly(hf, tmp_path):
    theirs, ours = hf.Events(), hf.Events()
    expected = hf.train(tmp_path / "stock", kind=hf.transformers.Trainer, callbacks=[theirs])
    assert hf.train(tmp_path / "whole", callbacks=[ours]) == expected
    assert vars(ours) == vars(theirs)
    assert steps(tmp_path / "whole") == stock_steps(tmp_path / "stock") == [2, 4, 6, 8]
    assert xla_dcp.Run(tmp_path / "whole/_checkpoints").metrics(4)["loss"] == expected.losses[3][2]
    for step in (3, 5, 7):
        hf.train_until_crash(tmp_path, step, "auto")
    trainer = hf.trainer(tmp_path, net=hf.model(seed=9))
    trainer.train(True)
    assert hf.outcome(trainer) == expected
    # A finished run, started again, trains no step more.
    assert hf.train(tmp_path, True, net=hf.model(seed=9)) == expected
    trainer.save_model()
    opened = hf.transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert hf.same_bits(hf.weights(opened), expected.weights)


ORDERS = {
    "an evaluation after each epoch": {"eval_strategy": "epoch"},
    "a last step with fewer batches": {"per_device_train_batch_size": 5},
    "an order from the global generator": {"train_sampling_strategy": "group_by_length"},
    "a stream that runs out": {"data": "stream"},
    "an epoch that a callback ends": {"callbacks": "stop epoch"},
    "a scheduler that follows the loss": {
        "eval_strategy": "epoch",
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
    },
    "saves by epoch": {"save_strategy": "epoch", "max_steps": -1, "num_train_epochs": 2.5},
    "bf16": {"bf16": True},
    "workers that persist": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
}


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[slow] * (n > 2)) for n, x in enumerate(ORDERS)]
)
@on_ranks(1)
def test_a_resume_from_any_step_is_exact(hf, tmp_path, case):
    settings = {"save_steps": 1, "max_steps": 7} | ORDERS[case]
    if "data" in settings:
        settings["data"] = hf.Stream(24)
    if "callbacks" in settings:
        settings["callbacks"] = [hf.At(2, lambda c: setattr(c, "should_epoch_stop", True))]
    expected = hf.train(tmp_path / "stock", kind=hf.transformers.Trainer, **settings)
    assert hf.train(tmp_path, **settings) == expected
    assert len(steps(tmp_path)) > 2
    for step in steps(tmp_path)[1:]:
        resume = tmp_path / f"_checkpoints/{step}"
        again = hf.train(tmp_path / f"from {step}", resume, net=hf.model(seed=9), **settings)
        assert again == expected, step


@slow
@on_ranks(1)
def test_a_callback_may_save_by_itself(hf, tmp_path):
    trainer = hf.trainer(tmp_path, save_strategy="no")
    trainer.add_callback(hf.At(4, lambda _: trainer._save_checkpoint(trainer.model, None)))
    trainer.train()
    assert steps(tmp_path) == [4]
    assert hf.same_bits(hf.train(tmp_path, True).weights, hf.weights(trainer.model))


@slow
@on_ranks(1)
def test_a_finished_run_can_be_given_more_steps(hf, tmp_path):
    settings = {"lr_scheduler_type": "constant", "save_strategy": "epoch"}
    hf.train(tmp_path, max_steps=4, **settings)
    assert hf.train(tmp_path, True, **settings) == hf.train(tmp_path / "whole", **settings)


@on_ranks(1)
def test_a_half_written_or_damaged_step_is_never_resumed(hf, tmp_path):
    expected = hf.train(tmp_path)
    run = tmp_path / "_checkpoints"
    (run / "8/.metadata").unlink()
    data = max((run / "6").glob("*.distcp"), key=os.path.getsize)
    (bits := bytearray(data.read_bytes()))[len(bits) // 2] ^= 1
    data.write_bytes(bits)
    with pytest.raises(CheckpointError, match="step 8"):
        hf.train(tmp_path, run / "8")
    trainer = hf.trainer(tmp_path, net=hf.model(seed=9))
    with pytest.warns(CheckpointWarning) as caught:
        trainer.train(True)
    assert any("step 4 is restored" in str(one.message) for one in caught)
    assert hf.outcome(trainer) == expected


@on_ranks(1)
def test_resume_from_checkpoint_names_a_step_or_needs_one(hf, tmp_path):
    with pytest.raises(ValueError, match="'auto' starts afresh"):
        hf.train(tmp_path, True)
    expected = hf.train(tmp_path, max_steps=5)
    for name in ("checkpoint-2", "_checkpoints/2"):
        events = hf.Events()
        assert hf.train(tmp_path, str(tmp_path / name), max_steps=5, callbacks=[events]) == expected
        assert events.saves == [4, 5]
    with pytest.raises(xla_dcp.CheckpointNotFoundError, match="no step 3"):
        hf.train(tmp_path, tmp_path / "checkpoint-3")
    with pytest.raises(StateMismatchError, match=r"layers\.1"):
        hf.train(tmp_path, True, net=hf.model(num_hidden_layers=2))
    frozen = hf.model()
    frozen.model.norm.requires_grad_(False)
    with pytest.raises(StateMismatchError, match=r"Unexpected: 'optimizer\.state"):
        hf.train(tmp_path, True, net=frozen)


@pytest.mark.parametrize(
    ("limit", "scores", "kept"),
    [
        (2, [1, 5, 5, 3], [4, 8]),
        pytest.param(3, [5, 1, 2, 3], [2, 6, 8], marks=slow),
        pytest.param(2, [1, 2, 3, 4], [6, 8], marks=slow),
        pytest.param(None, [1, 5, 2, 3], [2, 4, 6, 8], marks=slow),
    ],
)
@on_ranks(1)
def test_the_limit_counts_the_best_which_is_loaded_after_a_restart(
    hf, tmp_path, limit, scores, kept
):
    settings = BEST | {"save_total_limit": limit}
    stock = hf.transformers.Trainer
    expected = hf.train(tmp_path / "stock", kind=stock, metrics=scored(scores), **settings)
    hf.train_until_crash(tmp_path / "first", 7, metrics=scored(scores), **settings)
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    trainer = hf.trainer(moved, metrics=scored(scores[3:]), **settings)
    trainer.train(True)
    assert hf.outcome(trainer) == expected
    assert steps(moved) == stock_steps(tmp_path / "stock") == kept
    best = 2 + 2 * scores.index(max(scores))
    assert trainer.state.best_model_checkpoint == str(moved / f"_checkpoints/{best}")


@slow
@on_ranks(1)
def test_the_other_ways_to_keep_steps(hf, tmp_path):
    hf.train(tmp_path / "1", metrics=scored([1, 5, 2, 3]), save_total_limit=1, **BEST)
    assert steps(tmp_path / "1") == [4, 8]
    hf.train(tmp_path / "no best", save_total_limit=1, eval_strategy="steps", eval_steps=6)
    assert steps(tmp_path / "no best") == [8]
    hf.train(tmp_path / "best", metrics=scored([1, 5, 2, 3]), save_strategy="best", **BEST)
    assert steps(tmp_path / "best") == [2, 4]
    asking = hf.At(3, lambda control: setattr(control, "should_save", True))
    hf.train(tmp_path / "no", save_strategy="no", callbacks=[asking])
    assert steps(tmp_path / "no") == [3]
    hf.train(tmp_path / "ratio", save_steps=0.5)
    assert steps(tmp_path / "ratio") == [4, 8]


@slow
@on_ranks(1)
def test_a_best_step_that_has_gone_is_reported(hf, tmp_path):
    hf.train_until_crash(tmp_path, 7, metrics=scored([5, 1, 2]), **BEST)
    shutil.rmtree(tmp_path / "_checkpoints/2")
    with pytest.warns(CheckpointWarning, match="best checkpoint so far.*is gone"):
        hf.train(tmp_path, True, metrics=scored([3]), **BEST)


@slow
@on_ranks(1)
def test_a_callback_gets_its_state_back(hf, tmp_path):
    def settings(scores):
        stopping = hf.transformers.EarlyStoppingCallback(early_stopping_patience=2)
        restoring = {"restore_callback_states_from_checkpoint": True, "max_steps": 12}
        return BEST | restoring | {"callbacks": [stopping], "metrics": scored(scores)}

    hf.train_until_crash(tmp_path, 5, **settings([5, 1]))
    assert (ended := hf.train(tmp_path, True, **settings([1] * 4))).step == 6
    assert hf.train(tmp_path, True, net=hf.model(seed=9), **settings([9] * 4)) == ended


@slow
@on_ranks(1)
def test_a_stop_for_sigterm_is_not_the_end_of_an_epoch(hf, tmp_path):
    settings = ORDERS["a scheduler that follows the loss"] | {"enable_jit_checkpoint": True}
    settings |= {"save_strategy": "epoch"}
    assert hf.train(tmp_path, callbacks=[hf.sigterm_at(4)], **settings).step == 4
    assert hf.train(tmp_path, True, **settings) == hf.train(tmp_path / "whole", **settings)


@slow
@on_ranks(1)
def test_folders_named_as_the_stock_trainers(hf, tmp_path):
    expected = hf.train(tmp_path / "ours", max_steps=4)
    hf.model(seed=9).save_pretrained(tmp_path / "ours/checkpoint-2")  # As a callback may.
    for output_dir in (tmp_path / "ours", tmp_path / "other"):
        assert hf.train(output_dir, tmp_path / "ours/checkpoint-2", max_steps=4) == expected
    hf.train(tmp_path / "ours", kind=hf.transformers.Trainer)
    with pytest.warns(CheckpointWarning, match="checkpoint-8 is resumed"):
        assert hf.train(tmp_path / "ours", "auto").step == 8


@on_ranks(1)
def test_save_only_model_stores_no_optimizer(hf, tmp_path):
    expected = hf.train(tmp_path, save_only_model=True, max_steps=2)
    assert "optimizer" not in xla_dcp.load(tmp_path / "_checkpoints/2")
    with pytest.warns(CheckpointWarning, match="only the model"):
        assert hf.train(tmp_path, True, net=hf.model(seed=9), max_steps=2) == expected


@on_ranks(1)
def test_sigterm_commits_the_step_and_exits(hf, tmp_path):
    expected, handler = hf.train(tmp_path / "whole"), signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        hf.train(tmp_path, callbacks=[hf.sigterm_at(3)])
    assert steps(tmp_path) == [2, 3]
    # As with transformers' own switch, `train` then returns.
    trainer = hf.trainer(tmp_path, callbacks=[hf.sigterm_at(5)], enable_jit_checkpoint=True)
    assert trainer.train(True).global_step == 5
    assert trainer.checkpoint_manager.preempted
    assert (steps(tmp_path), stock_steps(tmp_path)) == ([2, 3, 4, 5], [])
    assert signal.getsignal(signal.SIGTERM) == handler
    assert hf.train(tmp_path, True) == expected


def _on_a_bucket(hf, folder, uri, options):
    scores = [1, 5, 2, 3]
    expected = hf.train(folder / "disk", metrics=scored(scores), **BEST)
    tiers = {"storage_options": options, "local": folder / "ram", "local_every": 1}
    settings = BEST | {"uri": uri, "options": tiers, "save_total_limit": 2}
    hf.train_until_crash(folder / "host", 6, "auto", metrics=scored(scores), **settings)
    assert xla_dcp.Run(uri, options).steps() == [2, 4]
    trainer = hf.trainer(folder / "host", metrics=scored(scores[2:]), **settings)
    trainer.train(True)
    report = trainer.checkpoint_manager.last_restore
    assert report.bytes_by_tier["local"] > 0 == report.bytes_by_tier["durable"]
    assert hf.outcome(trainer) == expected
    assert (xla_dcp.Run(uri, options).steps(), os.listdir(folder / "host")) == ([4, 8], [])


def test_a_bucket_with_a_local_tier(cpu_ranks, tmp_path, gcs):  # noqa: F811
    run_on(cpu_ranks, 1, _on_a_bucket, tmp_path, gcs.uri, gcs.options)


@on_ranks(1)
def test_the_stock_trainers_checkpoints_resume(hf, tmp_path):
    expected = hf.train(tmp_path, kind=hf.transformers.Trainer)
    (tmp_path / "checkpoint-8/trainer_state.json").write_text('{"epoch"')
    (tmp_path / "checkpoint-6/checkpoint-is-incomplete.txt").touch()
    with pytest.raises(CheckpointError, match="checkpoint-8 is half written"):
        hf.train(tmp_path, tmp_path / "checkpoint-8")
    with pytest.raises(StateMismatchError, match=r"layers\.1"):
        hf.train(tmp_path, tmp_path / "checkpoint-4", net=hf.model(num_hidden_layers=2))
    with pytest.warns(CheckpointWarning, match="half written"):
        hf.train_until_crash(tmp_path, 7, True, net=hf.model(seed=9))
    assert steps(tmp_path) == [6]
    shutil.rmtree(tmp_path / "checkpoint-8")
    assert hf.train(tmp_path, True, net=hf.model(seed=9), save_total_limit=1) == expected
    assert (steps(tmp_path), stock_steps(tmp_path)) == ([8], [2, 4, 6])


@slow
@on_ranks(1)
def test_a_stock_checkpoint_with_separate_experts_resumes_into_fused_ones(hf, tmp_path):
    expected = hf.train(tmp_path, kind=hf.transformers.Trainer, net=hf.experts(), max_steps=4)
    assert xla_dcp.load(tmp_path / "checkpoint-2").keys() - expected.weights.keys()
    assert hf.train(tmp_path, tmp_path / "checkpoint-2", net=hf.experts(9), max_steps=4) == expected


@slow
@on_ranks(1)
def test_the_best_may_be_the_stock_trainers(hf, tmp_path):
    settings, stock = BEST | {"save_total_limit": 1}, hf.transformers.Trainer
    expected = hf.train(tmp_path / "whole", kind=stock, metrics=scored([5, 1, 2, 3]), **settings)
    hf.train_until_crash(tmp_path, 5, kind=stock, metrics=scored([5, 1]), **settings)
    hf.train_until_crash(tmp_path, 7, True, metrics=scored([2]), **settings)
    assert hf.train(tmp_path, True, metrics=scored([3]), **settings) == expected


@slow
@on_ranks(1)
def test_a_smaller_batch_that_was_found_is_resumed(hf, tmp_path):
    class Cramped(xla_dcp.hf.Trainer):
        room = 3

        def training_step(self, model, inputs, *args):
            if len(inputs["labels"]) > self.room:
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(model, inputs, *args)

    settings = {"kind": Cramped, "auto_find_batch_size": True}
    expected = hf.train(tmp_path / "whole", **settings)
    hf.train_until_crash(tmp_path, 5, "auto", **settings)
    Cramped.room = 4
    assert hf.train(tmp_path, True, **settings) == expected


@on_ranks(1)
def test_the_mixin_fits_a_subclass_and_takes_more_state(hf, tmp_path):
    class Counting(hf.transformers.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.batches = {"count": 0}

        def training_step(self, *args):
            self.batches["count"] += 1
            return super().training_step(*args)

    class Ours(xla_dcp.hf.CheckpointMixin, Counting):
        def checkpoint_state(self):
            return super().checkpoint_state() | {"batches": self.batches}

    hf.train_until_crash(tmp_path, 3, kind=Ours, max_steps=4)
    (trainer := hf.trainer(tmp_path, kind=Ours, max_steps=4)).train(True)
    assert trainer.batches == {"count": 8}
    for lost in (lambda: 8, lambda: {"count": 8}):
        trainer.checkpoint_state = lambda lost=lost: {"model": trainer.model, "batches": lost()}
        with pytest.raises(CheckpointError, match="cannot fill the int"):
            trainer.train(True)
    hf.train(tmp_path / "without", max_steps=1)
    with pytest.raises(StateMismatchError, match="Missing: 'batches"):
        hf.train(tmp_path / "without", True, kind=Ours)
    added = {"options": {"exclude": "batches"}, "max_steps": 2}
    assert hf.train(tmp_path / "without", True, kind=Ours, **added).step == 2

    with pytest.raises(CheckpointError, match="put the mixin before"):
        type("Backwards", (Counting, xla_dcp.hf.CheckpointMixin), {})
    Counting._save_optimizer_and_scheduler = lambda *_: None
    with pytest.warns(CheckpointWarning, match="Counting._save_optimizer_and_scheduler"):
        hf.trainer(tmp_path, kind=Ours)
    with pytest.warns(CheckpointWarning, match=r"without 'Own.save_model', 'Own._save'"):
        methods = dict.fromkeys(("_save", "save_model"))
        hf.trainer(tmp_path, kind=type("Own", (xla_dcp.hf.Trainer,), methods))


@on_ranks(1)
def test_a_peft_model_is_saved_without_its_base(hf, tmp_path):
    import peft

    expected = hf.train(tmp_path / "stock", kind=hf.transformers.Trainer, net=hf.lora())
    hf.train_until_crash(tmp_path, 7, tmp_path / "stock/checkpoint-2", net=hf.lora(seed=9))
    saved = xla_dcp.load(tmp_path / "_checkpoints/6", keys="model")["model"]
    assert {"lora_" in key for key, value in saved.items() if torch.is_tensor(value)} == {True}
    with pytest.raises(StateMismatchError, match="base"):
        hf.train(tmp_path, True, net=hf.lora(base_seed=9))
    (trainer := hf.trainer(tmp_path, net=hf.lora(seed=9))).train(True)
    assert hf.outcome(trainer) == expected
    trainer.save_model()
    opened = peft.PeftModel.from_pretrained(hf.model(), tmp_path)
    assert hf.same_bits(hf.weights(opened), expected.weights)


@slow
@on_ranks(1)
def test_a_peft_models_new_embeddings_resume_with_any_seed(hf, tmp_path):
    import peft

    def larger(seed):
        torch.manual_seed(seed)
        base = hf.transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        base.resize_token_embeddings(base.config.vocab_size + 8, mean_resizing=False)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"]))

    hf.model().save_pretrained(tmp_path / "base")
    expected = hf.train(tmp_path, net=larger(0), max_steps=4)
    assert hf.train(tmp_path, tmp_path / "checkpoint-2", net=larger(1), max_steps=4) == expected


@on_ranks(1)
def test_a_transformers_whose_methods_have_moved_is_refused(hf, tmp_path):
    stock = hf.transformers.Trainer
    for change, problem in [
        (lambda p: p.delattr(stock, "_save_checkpoint"), "_save_checkpoint is missing"),
        (lambda p: p.setattr(stock, "_run_epoch", lambda self, x: 0), "_run_epoch takes other"),
        (lambda p: p.setattr(stock, "_finalize_training", lambda self: 0), "no longer called"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            change(patch)
            with pytest.raises(CheckpointError, match=f"{hf.transformers.__version__}.*{problem}"):
                hf.trainer(tmp_path)


@on_ranks(1)
def test_settings_that_cannot_be_honoured_are_refused(hf, tmp_path):
    for folder, settings, problem in [
        ("gs://bucket/run", {}, "pass checkpoint_uri='gs://bucket/run'"),
        (tmp_path, {"options": {"keep": 2}}, "set save_total_limit"),
        (tmp_path, {"options": {"locale": "x"}}, "has 'locale'"),
        (tmp_path, {"push_to_hub": True}, "hub_strategy='end'"),
    ]:
        with pytest.raises(CheckpointError, match=problem):
            hf.trainer(folder, **settings)
    with pytest.raises(CheckpointError, match="only inside train"):
        hf.trainer(tmp_path)._save_checkpoint(None, None)


@slow
@on_ranks(1)
def test_a_last_save_that_fails_fails_train(hf, tmp_path):
    def block(_):
        (tmp_path / "_checkpoints").mkdir(exist_ok=True)
        (tmp_path / "_checkpoints/8").touch()

    with pytest.raises(CheckpointError, match="_checkpoints/8"):
        hf.train(tmp_path, callbacks=[hf.At(8, block)])
    assert steps(tmp_path) == [2, 4, 6]

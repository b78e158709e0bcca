"""The Trainer under DDP and FSDP2 on CPU ranks, and under XLA's FSDPv2 on the pod."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import xla_dcp
from tests.hf.trainer_ranks import cpu_ranks, on_ranks, run_on  # noqa: F401
from xla_dcp import CheckpointWarning

ROOT = Path(__file__).parents[2]
STRATEGIES = ["plain", "fsdp2", "fsdp2 at load"]
pytestmark = pytest.mark.slow


def steps(folder):
    return xla_dcp.Run(folder / "_checkpoints").steps()


@pytest.mark.parametrize("strategy", STRATEGIES)
@on_ranks(2)
def test_sigterm_to_one_rank_then_the_best_model_and_its_folder(hf, tmp_path, strategy):
    best = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True}
    settings = best | {"strategy": strategy, "max_steps": 12, "save_steps": 4}
    settings |= {"metric_for_best_model": "epoch", "greater_is_better": False}
    settings |= {"metrics": lambda _: {"epoch": 0.0}}
    expected = hf.train(tmp_path / "whole", **settings)
    with pytest.raises(SystemExit, match="143"):
        hf.train(tmp_path, callbacks=[hf.sigterm_at(5, rank=1)], **settings)
    assert 5 <= steps(tmp_path)[-1] < 12
    trainer = hf.trainer(tmp_path, net=hf.model(seed=9), **settings)
    trainer.train(True)
    assert hf.outcome(trainer) == expected
    trainer.save_model()
    hf.dist.barrier()
    opened = hf.transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    fourth = xla_dcp.load(tmp_path / "_checkpoints/4", keys="model")["model"]
    assert hf.same_bits(hf.weights(opened), {key: x.numpy() for key, x in fourth.items()})


@pytest.mark.parametrize(
    ("strategy", "config"),
    [("plain", {}), ("fsdp2", {}), ("fsdp2", {"state_dict_type": "SHARDED_STATE_DICT"})],
)
@on_ranks(2)
def test_the_stock_trainers_checkpoints_resume(hf, tmp_path, strategy, config):
    settings = {"strategy": strategy} | ({"fsdp_config": config} if config else {})
    expected = hf.train(tmp_path, kind=hf.transformers.Trainer, **settings)
    hf.dist.barrier()
    trainer = hf.trainer(tmp_path, net=hf.model(seed=9), **settings)
    trainer.train(str(tmp_path / "checkpoint-4"))
    assert hf.outcome(trainer) == expected
    trainer.save_model()
    hf.dist.barrier()
    opened = hf.transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert hf.same_bits(hf.weights(opened), expected.weights)


def _part_of_a_run(hf, folder, strategy, stop):
    """The samples of each step, and the weights at the start and at the end."""
    seen, ends = {}, []

    class Watching(xla_dcp.hf.Trainer):
        def training_step(self, model, inputs, *args):
            ends.extend([] if ends else [hf.weights(self.model)])
            seen.setdefault(self.state.global_step, []).extend(inputs["labels"][:, 0].tolist())
            return super().training_step(model, inputs, *args)

    batch = 12 // hf.dist.get_world_size()
    settings = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 1}
    settings |= {"net": hf.model(attention_dropout=0.0), "data": hf.samples(36)}
    stopping = hf.At(stop, lambda control: setattr(control, "should_training_stop", True))
    end = hf.train(
        folder, "auto", kind=Watching, strategy=strategy, callbacks=[stopping], **settings
    )
    return seen, ends[0], end.weights


@pytest.mark.parametrize(("first", "then", "size"), [("plain", "fsdp2", 3), ("fsdp2", "fsdp2", 4)])
def test_two_ranks_resume_on_more(cpu_ranks, tmp_path, first, then, size):  # noqa: F811
    def by_step(results):
        return {step: sorted(x for one in results for x in one[0][step]) for step in results[0][0]}

    whole = run_on(cpu_ranks, 2, _part_of_a_run, tmp_path / "whole", first, 8)
    before = run_on(cpu_ranks, 2, _part_of_a_run, tmp_path, first, 4)
    after = run_on(cpu_ranks, size, _part_of_a_run, tmp_path, then, 8)
    assert (list(by_step(after)), by_step(before) | by_step(after)) == (
        [4, 5, 6, 7],
        by_step(whole),
    )
    for key, value in before[0][2].items():
        assert after[-1][1][key].tobytes() == value.tobytes()
        assert after[-1][2][key] == pytest.approx(whole[0][2][key], abs=1e-5)


@on_ranks(2)
def test_another_global_batch_size_is_warned_of(hf, tmp_path):
    hf.train_until_crash(tmp_path, 3)
    with pytest.warns(CheckpointWarning, match="had 16 samples .* now have 8"):
        assert hf.train(tmp_path, True, gradient_accumulation_steps=1).step == 8


def _kills(*arguments):
    command = [sys.executable, "-m", "tests.hf.kills", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("arguments", [["ddp", "--tier"], ["fsdp2"]], ids=" ".join)
def test_a_run_that_is_killed_20_times_ends_bit_identical(arguments):
    figures = _kills(*arguments, "--kills", "20")
    assert figures["bit-identical"]
    assert figures["different newest steps"] > 3


@pytest.mark.xla
def test_a_pod_that_is_killed_resumes_from_2_hosts_onto_3_bit_identical(pod):
    figures = _kills("xla", "--kills", "1", "--hosts", "2", "3", "--seed", "1")
    assert figures["bit-identical"]
    assert figures["different newest steps"] == 1


def _stock_on_the_cpu(hf, folder):
    settings = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    net = hf.model(attention_dropout=0.0)
    return hf.train(folder, kind=hf.transformers.Trainer, net=net, **settings).weights


def _on_the_pod(_, folder):
    import torch_xla

    from tests.hf import training as hf

    def trainer(**settings):
        return hf.trainer(
            folder, strategy="xla", net=hf.model(9, attention_dropout=0.0), **settings
        )

    with pytest.raises(SystemExit, match="143"):
        trainer(callbacks=[hf.sigterm_at(3, rank=1)]).train(str(folder / "checkpoint-2"))
    (last := trainer()).train(str(folder / "_checkpoints"))
    last.save_model(str(folder / "model"))
    opened = hf.transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    assert hf.same_bits(hf.weights(opened), hf.weights(last.model))
    assert last.model.lm_head.weight is last.model.model.embed_tokens.weight
    moment = last.optimizer.state[last.model.lm_head.weight]["exp_avg"]
    assert torch_xla._XLAC._get_xla_sharding_spec(moment).startswith("{devices")
    return hf.weights(opened)


@pytest.mark.xla
def test_a_pod_resumes_the_stock_trainer_heeds_sigterm_and_saves_a_model(pod, cpu_ranks, tmp_path):  # noqa: F811
    [expected] = run_on(cpu_ranks, 1, _stock_on_the_cpu, tmp_path)
    for weights in pod.run(2, _on_the_pod, tmp_path, group=None):
        for key, value in expected.items():
            assert weights[key] == pytest.approx(value, abs=1e-4), key


def _with_lora(hf, folder, strategy):
    import peft

    settings = {"strategy": strategy, "max_steps": 4}
    expected = hf.train(folder / "whole", net=hf.lora(), **settings)
    trainer = hf.trainer(folder, net=hf.lora(seed=9), **settings)
    trainer.train(folder / "whole/_checkpoints/2")
    assert hf.outcome(trainer) == expected
    trainer.save_model()
    opened = peft.PeftModel.from_pretrained(hf.model(), folder, torch_device="cpu")
    assert hf.same_bits(hf.weights(opened), expected.weights)
    saved = xla_dcp.load(folder / "_checkpoints/4", keys="model")["model"]
    assert not [key for key in saved if "embed_tokens" in key]


def test_lora_under_fsdp2(cpu_ranks, tmp_path):  # noqa: F811
    run_on(cpu_ranks, 2, _with_lora, tmp_path, "fsdp2")


def _with_lora_on_the_pod(_, folder):
    from tests.hf import training

    _with_lora(training, folder, "xla")


@pytest.mark.xla
def test_lora_on_the_pod(pod, tmp_path):
    pod.run(2, _with_lora_on_the_pod, tmp_path)


def _example(folder, *launcher, stop_at=None, **variables):
    """Its exit code."""
    command = [sys.executable, *launcher, ROOT / "examples/trainer.py", folder, "--steps=60"]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | variables
    with subprocess.Popen(command, env=variables) as job:
        try:
            while stop_at and job.poll() is None and stop_at not in steps(folder):
                time.sleep(0.005)
            if stop_at:
                job.terminate()
            return job.wait(200)
        finally:
            job.terminate()


def test_the_example_runs_under_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    assert _example(tmp_path, *torchrun, "--nproc-per-node=2", USE_TORCH_XLA="0") == 0
    assert steps(tmp_path) == [40, 60]
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.xla
def test_the_example_is_stopped_on_xla_and_resumes(tmp_path):
    assert _example(tmp_path, stop_at=20, CPU_NUM_DEVICES="2") == 143
    assert 20 <= steps(tmp_path)[-1] < 60
    assert not (tmp_path / "model.safetensors").exists()
    assert _example(tmp_path, CPU_NUM_DEVICES="2") == 0
    assert steps(tmp_path)[-1] == 60
    assert (tmp_path / "model.safetensors").exists()

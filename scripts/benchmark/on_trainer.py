"""How long a save stops the Trainer, for GPT-2 small with AdamW: 1.5 GB."""

import os
import time

import torch
import torch.distributed as dist

from scripts.benchmark.on_dtensor import on_two_ranks
from scripts.benchmark.workloads import emptied

_SAVES = 4
_SECONDS_BETWEEN = 10
"""In place of the steps between two saves, which outlast a save in a real run."""


def pause(contender, folder, case):
    """The stock Trainer cannot train under XLA's FSDPv2, so the XLA cases have one device."""
    os.environ.update(USE_TORCH_XLA=str(int("XLA" in case)), OMP_NUM_THREADS="1")
    os.environ["CPU_NUM_DEVICES"] = "1"
    arguments = contender, emptied(folder), case
    seconds = on_two_ranks(_train, *arguments) if case in ("DDP", "FSDP2") else _train(*arguments)
    return {f"Trainer pause, {case}": seconds[1:]}


def _train(contender, folder, case):
    # Only now, since transformers reads USE_TORCH_XLA as it is imported.
    import transformers

    import xla_dcp.hf
    from tests.hf.training import let_accelerate_shard_on_cpus

    seconds = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if "XLA" in case:
                import torch_xla

                torch_xla.sync(wait=True)
            if dist.is_initialized():
                dist.barrier()
            self.began = time.perf_counter()

        def on_save(self, args, state, control, **kwargs):
            if dist.is_initialized():
                dist.barrier()
            seconds.append(time.perf_counter() - self.began)
            time.sleep(_SECONDS_BETWEEN)

    if dist.is_initialized():
        rank = str(dist.get_rank())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    args = transformers.TrainingArguments(
        folder,
        use_cpu="XLA" not in case,
        fsdp=case == "FSDP2",
        optim="adamw_torch",
        per_device_train_batch_size=1,
        max_steps=_SAVES,
        save_steps=1,
        save_total_limit=2,
        logging_strategy="no",
        report_to="none",
    )
    if case == "FSDP2":
        let_accelerate_shard_on_cpus()
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    tokens = torch.randint(model.config.vocab_size, (2 * _SAVES, 16))
    shared = {
        "train_dataset": [{"input_ids": x, "labels": x} for x in tokens],
        "callbacks": [Clock],
    }
    if contender == "xla_dcp":
        options = {"staging": "device" if "device" in case else "host"}
        xla_dcp.hf.Trainer(model, args, checkpoint_options=options, **shared).train()
        if xla_dcp.Run(f"{folder}/_checkpoints").steps() != [_SAVES - 1, _SAVES]:
            raise RuntimeError("a step was not saved")
    else:
        transformers.Trainer(model, args, **shared).train()
    return seconds

"""A tiny language model with dropout and tied weights, and Trainers for it.

Only worker processes import this: transformers decides once whether it will use XLA.
"""

import gc
import os
import signal
import tempfile
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

import xla_dcp.hf
from xla_dcp.state.names import unwrapped

VOCABULARY, LENGTH = 64, 8
_CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "attention_dropout": 0.2,
    "tie_word_embeddings": True,
}
_XLA_FSDP = {"xla": True, "xla_fsdp_v2": True, "transformer_layer_cls_to_wrap": "LlamaDecoderLayer"}
transformers.utils.logging.disable_progress_bar()


class Killed(BaseException):
    """Ends a `train` as a crash does, but leaves the process for the next test."""


class At(transformers.TrainerCallback):
    """Calls `action(control)` at the end of a step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action(control)


def crash_at(step):
    def crash(_):
        raise Killed

    return At(step, crash)


def sigterm_at(step, rank=0):
    """The ranks are slow from then on, since they compare notes only five times a second."""

    class Signal(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == step and (not dist.is_initialized() or dist.get_rank() == rank):
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.3 * (state.global_step >= step and dist.is_initialized()))

    return Signal()


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.saves, self.epoch_ends = [], []

    def on_save(self, args, state, control, **kwargs):
        self.saves.append(state.global_step)

    def on_epoch_end(self, args, state, control, **kwargs):
        self.epoch_ends.append(state.global_step)


def samples(count, seed=1):
    """A sample's first token is its number."""
    tokens = torch.randint(
        VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(seed)
    )
    tokens[:, 0] = torch.arange(count)
    return [{"input_ids": row, "labels": row} for row in tokens]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(samples(self.count))


def model(seed=0, **changes):
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_CONFIG | changes))


def experts(seed=0):
    torch.manual_seed(seed)
    config = transformers.MixtralConfig(num_local_experts=3, num_key_value_heads=2, **_CONFIG)
    return transformers.MixtralForCausalLM(config)


def lora(seed=0, base_seed=0, **changes):
    import peft

    base = model(base_seed, **changes)
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(base, config)


def trainer(
    folder,
    *,
    strategy="plain",
    kind=None,
    net=None,
    data=None,
    callbacks=(),
    uri=None,
    options=None,
    metrics=None,
    **changes,
):
    """24 samples make 3 steps an epoch on one rank. `changes` are for `TrainingArguments`."""
    settings = {
        "use_cpu": strategy != "xla",
        "per_device_train_batch_size": 8 if strategy == "xla" else 4,
        "gradient_accumulation_steps": 1 if strategy == "xla" else 2,
        "max_steps": 8,
        "save_steps": 2,
        "logging_steps": 1,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "optim": "adamw_torch",
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    if strategy in ("xla", "fsdp2"):
        config = dict(_XLA_FSDP) if strategy == "xla" else {"version": 2}
        settings |= {"fsdp": True, "fsdp_config": config | changes.pop("fsdp_config", {})}
    gc.freeze()  # Each `train` collects garbage, which would take longer than the training.
    args = transformers.TrainingArguments(str(folder), **settings | changes)
    net = net or model()
    if strategy == "xla":
        import torch_xla

        torch_xla.manual_seed(0)  # `args.seed` does not reach XLA.
    elif strategy == "fsdp2":
        let_accelerate_shard_on_cpus()
    elif strategy == "fsdp2 at load":
        net = _sharded_at_load(net)
    ours = (
        {}
        if kind is transformers.Trainer
        else {"checkpoint_uri": uri, "checkpoint_options": options}
    )
    made = (kind or xla_dcp.hf.Trainer)(
        net,
        args,
        train_dataset=data or samples(24),
        eval_dataset=samples(8, seed=2),
        callbacks=list(callbacks),
        compute_metrics=metrics,
        **ours,
    )
    made.remove_callback(transformers.PrinterCallback)
    return made


def let_accelerate_shard_on_cpus():
    """accelerate ignores `fsdp` on CPUs, though its FSDP2 code runs there."""
    from accelerate import DistributedType, PartialState

    PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
    PartialState._shared_state["device"] = torch.device("cpu")


def _sharded_at_load(net):
    from transformers.distributed import DistributedConfig

    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        net.save_pretrained(folder[0])
        dist.barrier()
        config = DistributedConfig(fsdp_size=dist.get_world_size())
        net = type(net).from_pretrained(folder[0], distributed_config=config)
        dist.barrier()
    return net


def weights(net):
    whole = {
        unwrapped(key): (value.full_tensor() if isinstance(value, DTensor) else value).cpu()
        for key, value in net.state_dict().items()
    }
    return {key: value.numpy().copy() for key, value in whole.items()}


def same_bits(ours, theirs):
    return ours.keys() == theirs.keys() and all(
        ours[key].tobytes() == theirs[key].tobytes() for key in ours
    )


@dataclass
class Outcome:
    weights: dict
    step: int
    losses: list
    """Of training and of evaluation, over all the run's lives."""

    def __eq__(self, other):
        is_same = (self.step, self.losses) == (other.step, other.losses)
        return is_same and same_bits(self.weights, other.weights)

    def __repr__(self):
        return f"Outcome(step={self.step}, losses={self.losses})"


def outcome(made):
    names = ("loss", "eval_loss")
    losses = [(e["step"], n, e[n]) for e in made.state.log_history for n in names if n in e]
    return Outcome(weights(made.model), made.state.global_step, losses)


def train(folder, resume=None, **settings):
    made = trainer(folder, **settings)
    made.train(resume)
    return outcome(made)


def train_until_crash(folder, step, resume=None, callbacks=(), **settings):
    try:
        train(folder, resume, callbacks=[*callbacks, crash_at(step)], **settings)
    except Killed:
        return
    raise AssertionError(f"training never came to step {step}")

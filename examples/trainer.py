"""Train a small language model with the Hugging Face Trainer, and survive restarts.

    python examples/trainer.py out                    # With torch_xla: FSDPv2, a process a host.
    USE_TORCH_XLA=0 torchrun --nproc-per-node=2 examples/trainer.py out       # DDP.

Stop it in any way, and run the same command again.
"""

import argparse

import torch
import transformers

import xla_dcp.hf


class Counting(torch.utils.data.Dataset):
    """Each sample counts up from a number of its own."""

    def __len__(self):
        return 256

    def __getitem__(self, index):
        tokens = (torch.arange(16) + index) % 128
        return {"input_ids": tokens, "labels": tokens}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_dir")
    parser.add_argument("--checkpoint-uri", help="such as gs://my-bucket/run")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()

    if transformers.utils.is_torch_xla_available():
        import torch_xla.runtime

        torch_xla.runtime.use_spmd()
        devices = {"fsdp": True, "fsdp_config": {"xla": True, "xla_fsdp_v2": True}}
    else:
        devices = {"use_cpu": not torch.cuda.is_available(), "dataloader_num_workers": 1}
    args = transformers.TrainingArguments(
        options.output_dir,
        max_steps=options.steps,
        learning_rate=0.01,
        optim="adamw_torch",
        logging_steps=10,
        save_steps=20,
        save_total_limit=2,
        disable_tqdm=True,
        **devices,
    )

    transformers.set_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64}
    config = transformers.LlamaConfig(
        num_hidden_layers=1, num_attention_heads=2, attention_dropout=0.1, **sizes
    )
    trainer = xla_dcp.hf.Trainer(
        transformers.LlamaForCausalLM(config),
        args,
        train_dataset=Counting(),
        checkpoint_uri=options.checkpoint_uri,
    )
    trainer.train(resume_from_checkpoint="auto")
    trainer.save_model()


if __name__ == "__main__":
    main()

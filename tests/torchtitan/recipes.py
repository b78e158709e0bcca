"""torchtitan's Llama 3 debug model, on text that is made here. Settings come in $RECIPE."""

import json
import os
from dataclasses import dataclass, replace

from torchtitan.components import checkpointer
from torchtitan.components.data.sources import IndexedJsonlSource
from torchtitan.components.data.text_datasets import DATASETS
from torchtitan.components.optim import EMA, OptimizersContainer
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

import xla_dcp.torchtitan


class Bytes(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **_):
        super().__init__()
        self.eos_id = 256

    def encode(self, text, **_):
        return [257, *text.encode(), self.eos_id]

    def decode(self, tokens):
        return bytes(token for token in tokens if token < 256).decode()

    def get_vocab_size(self):
        return 258


def debugmodel():
    settings = json.loads(os.environ["RECIPE"])
    parallelism = ParallelismConfig(**settings.get("parallelism", {}))
    config = llama3_debugmodel(seq_len=16, parallelism=parallelism)
    source = IndexedJsonlSource.Config(patterns=(settings["text"],))
    config.dataloader.dataset = replace(
        config.dataloader.dataset, dataset=replace(DATASETS["c4_test"], source=source)
    )
    config.dataloader.shuffle = True
    config.tokenizer, config.hf_assets_path = Bytes.Config(), os.path.dirname(settings["text"])
    config.training.steps = settings["steps"]
    config.training.num_tokens_per_microbatch_per_dp_rank = 32
    config.training.mixed_precision_param, config.training.disable_cuda_graphs = "float32", True
    config.optim.ema = EMA.Config(decays=[0.9])
    config.activation_remat = None
    config.debug.seed, config.debug.enable_structured_logging = settings.get("seed", 1), False
    config.create_seed_checkpoint = settings.get("create_seed", False)
    if settings.get("frozen"):
        # What such a run saves next is what it restored.
        OptimizersContainer.step = lambda *_: None
    home = checkpointer if settings.get("stock") else xla_dcp.torchtitan
    config.checkpointer = home.CheckpointManager.Config(**settings.get("checkpointer", {}))
    return config

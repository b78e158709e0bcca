"""`from_pretrained` and `export`, against transformers' own loading and saving."""

import contextlib
import json

import pytest
import safetensors.torch
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import xla_dcp
import xla_dcp.hf
from tests.support import xla
from tests.support.tensors import assert_holds, assert_same
from xla_dcp import CheckpointError, CheckpointNotFoundError, CheckpointWarning, StateMismatchError

SIZES = {"vocab_size": 61, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 11},
    "qwen2_moe": {"num_experts": 4, "shared_expert_intermediate_size": 8, **EXPERTS},
    "qwen3_moe": {"num_experts": 4, **EXPERTS},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "phimoe": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
    "deepseek_v3": {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "v_head_dim": 4}
    | {"first_k_dense_replace": 1, **EXPERTS, **LATENT},
}
QUICK = ("llama", "mixtral")
WORDS = torch.arange(3, 15).view(2, 6)


def tiny(family, kind=transformers.AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | settings)
    return kind.from_config(config).eval()


def weights_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return dict(sorted(x for file in files for x in safetensors.torch.load_file(file).items()))


def assert_same_model(model, expected):
    assert type(model).__name__.removeprefix("FSDP") == type(expected).__name__
    for tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        ours, theirs = dict(tensors(model)), dict(tensors(expected))
        assert ours.keys() == theirs.keys()
        for key, tensor in theirs.items():
            assert_holds(ours[key].detach(), tensor.detach())


@pytest.mark.parametrize(
    "family", [pytest.param(x, marks=[] if x in QUICK else pytest.mark.slow) for x in FAMILIES]
)
def test_in_and_out_as_transformers_does_it(tmp_path, family):
    tiny(family).save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "theirs")
    model = xla_dcp.hf.from_pretrained(tmp_path / "theirs")
    assert_same_model(model, expected)
    assert torch.equal(model(WORDS).logits, expected(WORDS).logits)
    assert model.generation_config == expected.generation_config

    optimizer = torch.optim.AdamW(model.parameters())
    xla_dcp.save({"model": torch.compile(model), "optimizer": optimizer}, tmp_path / "saved")
    xla_dcp.hf.export(tmp_path / "saved", tmp_path / "ours", config=tiny(family).config)
    assert_same(weights_in(tmp_path / "ours"), weights_in(tmp_path / "theirs"))
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert torch.equal(again(WORDS).logits, expected(WORDS).logits)
    assert again.config.architectures == [type(expected).__name__]


@pytest.fixture
def mixtral(tmp_path):
    (model := tiny("mixtral")).save_pretrained(tmp_path / "mixtral")
    assert "model.layers.1.block_sparse_moe.experts.10.w3.weight" in weights_in(
        tmp_path / "mixtral"
    )
    return model, tmp_path / "mixtral"


def _last_dimensions(_, shape):
    return (*[None] * (len(shape) - 2), "a", "b") if len(shape) > 1 else None


def _onto_xla(rank, folder):
    with xla.nothing_compiled():
        model = xla_dcp.hf.from_pretrained(
            folder, mesh=xla.mesh((4, 2)), partition=_last_dimensions
        )
    assert all(tensor.is_xla for tensor in (*model.parameters(), *model.buffers()))
    assert "devices=[1,4,2]" in xla.sharding(model.model.layers[0].mlp.experts.gate_up_proj)
    assert_same_model(model, tiny("mixtral"))


@pytest.mark.xla
def test_separate_experts_go_straight_onto_an_xla_mesh(mixtral):
    _onto_xla(0, mixtral[1])


@pytest.mark.xla
@pytest.mark.slow
def test_the_same_on_a_pod(pod, mixtral):
    pod.run(2, _onto_xla, mixtral[1])


def _onto_ranks(rank, folder):
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        for part in (*model.model.layers, model):
            fully_shard(part)

    expected, mesh = tiny("mixtral"), init_device_mesh("cpu", (3,))
    model = xla_dcp.hf.from_pretrained(folder, prepare=shard)
    assert_same_model(model, expected)
    assert torch.equal(model(WORDS).logits, expected(WORDS).logits)
    model = xla_dcp.hf.from_pretrained(folder, mesh=mesh, partition=lambda *_: [Shard(-1)])
    assert_same_model(model, expected)
    torch.manual_seed(rank)
    kind = transformers.AutoModelForSequenceClassification
    model = xla_dcp.hf.from_pretrained(folder, model_class=kind, optional=["score", "lm_head"])
    return model.score.weight.tolist()


@pytest.mark.slow
def test_onto_fsdp2_or_a_device_mesh_and_a_new_head_is_the_same_on_all_ranks(workers, mixtral):
    first, *others = workers.run(3, _onto_ranks, mixtral[1])
    assert others == [first] * 2


def test_a_new_head_must_be_asked_for(mixtral):
    (base, folder), kind = mixtral, transformers.AutoModelForSequenceClassification
    with pytest.raises(StateMismatchError, match=r"missing from the checkpoint: 'score.weight'"):
        xla_dcp.hf.from_pretrained(folder, model_class=kind)
    with pytest.warns(
        CheckpointWarning, match=r"do not both have 'score.weight', 'lm_head.weight'"
    ):
        model = xla_dcp.hf.from_pretrained(folder, model_class=kind, strict=False, num_labels=50)
    assert model.score.weight.shape == (50, 16)
    assert model.score.weight.std().item() == pytest.approx(base.config.initializer_range, rel=0.2)
    assert_same_model(model.model, base.model)
    model = xla_dcp.hf.from_pretrained(folder, vocab_size=70, exclude=["lm_head", "*embed_tokens*"])
    assert model(WORDS).logits.isfinite().all() and model.lm_head.weight.any()
    assert_same_model(
        xla_dcp.hf.from_pretrained(folder, model_class=type(base.model), optional="lm_head"),
        base.model,
    )


def test_dtypes_and_a_bucket(mixtral, gcs, tmp_path):
    (model, folder), options = mixtral, {"storage_options": gcs.options}
    half = type(model).from_pretrained(folder, dtype=torch.bfloat16)
    assert_same_model(xla_dcp.hf.from_pretrained(folder, dtype="bfloat16"), half)
    xla_dcp.save(model, tmp_path / "saved")
    places = tmp_path / "saved", "gs://bucket/model"
    xla_dcp.hf.export(*places, config=model.config, key=None, dtype=torch.bfloat16, **options)
    assert_same_model(xla_dcp.hf.from_pretrained("gs://bucket/model", **options), half)
    with pytest.raises(CheckpointError, match="pass overwrite=True"):
        xla_dcp.hf.export(*places, config=model.config, key=None, **options)
    xla_dcp.hf.export(*places, config=model.config, key=None, overwrite=True, **options)
    assert_same_model(xla_dcp.hf.from_pretrained("gs://bucket/model", **options), model)


def test_obsolete_keys_pass_and_others_do_not(tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path)
    weights = weights_in(tmp_path) | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    (tmp_path / "model.safetensors").unlink()
    torch.save(weights, tmp_path / "pytorch_model.bin")
    assert_same_model(xla_dcp.hf.from_pretrained(tmp_path), model)
    torch.save(weights | {"model.extra": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(StateMismatchError, match=r"unexpected in the checkpoint: 'model.extra'"):
        xla_dcp.hf.from_pretrained(tmp_path)


@pytest.mark.parametrize("change", [0, 1])
def test_weights_that_came_untied_are_stored_once_only_if_they_are_equal(tmp_path, change):
    model = tiny("llama")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + change)
    xla_dcp.save({"model": model}, tmp_path / "saved")
    with warns_if(change, "both are written"):
        xla_dcp.hf.export(tmp_path / "saved", tmp_path / "out", config=model.config)
    assert ("lm_head.weight" in weights_in(tmp_path / "out")) == change
    with warns_if(change, "so it is untied"):
        loaded = xla_dcp.hf.from_pretrained(tmp_path / "out")
    assert torch.equal(loaded(WORDS).logits, model(WORDS).logits)


def warns_if(flag, text):
    return pytest.warns(CheckpointWarning, match=text) if flag else contextlib.nullcontext()


def test_conversions_that_split_or_transpose_work_and_others_are_named(tmp_path):
    from transformers import core_model_loading as core
    from transformers.conversion_mapping import register_checkpoint_conversion_mapping

    class Published(transformers.LlamaForCausalLM):
        pass

    def publish(*more):
        parts = [f"{name}_proj.weight" for name in "qkv"]
        mapping = [
            core.WeightConverter("qkv.weight", parts, [core.Transpose(0, 1), core.Chunk(0)]),
            core.WeightConverter(
                "down_proj.weight", "down_proj.weight", [core.Transpose(check_dims=True)]
            ),
            *more,
        ]
        register_checkpoint_conversion_mapping("Published", mapping, overwrite=True)

    publish()
    model = Published(tiny("llama").config).eval()
    xla_dcp.save({"model": model}, tmp_path / "saved")
    xla_dcp.hf.export(
        tmp_path / "saved", tmp_path / "out", config=model.config, model_class=Published
    )
    weights, attention = weights_in(tmp_path / "out"), model.model.layers[1].self_attn
    fused = torch.cat([getattr(attention, f"{name}_proj").weight for name in "qkv"]).T
    assert_holds(weights["model.layers.1.self_attn.qkv.weight"], fused.detach())
    weights = {k: x.T.contiguous() if "0.mlp.down" in k else x for k, x in weights.items()}
    safetensors.torch.save_file(weights, tmp_path / "out" / "model.safetensors")
    (tmp_path / "out" / "model.safetensors.index.json").unlink()
    assert_same_model(xla_dcp.hf.from_pretrained(tmp_path / "out", model_class=Published), model)
    publish(core.WeightConverter("up_proj.weight", "up_proj.weight", [core.Interleave(0)]))
    with pytest.raises(CheckpointError, match=r"up_proj.weight' with Interleave, which no layout"):
        xla_dcp.hf.from_pretrained(tmp_path / "out", model_class=Published)


def test_mistakes_are_named(mixtral, tmp_path):
    model, folder = mixtral
    with pytest.raises(CheckpointError, match="'device_map' is no option"):
        xla_dcp.hf.from_pretrained(folder, device_map="auto")
    for message, options in {
        "'subfolder' is no option": {"subfolder": "sub"},
        "never run": {"trust_remote_code": True},
        "not a str": {"config": "config.json"},
        "set 'num_labels' in that config": {"config": model.config, "num_labels": 3},
    }.items():
        with pytest.raises(CheckpointError, match=message):
            xla_dcp.hf.from_pretrained(folder, **{"trust_remote_code": False} | options)
    with pytest.raises(CheckpointNotFoundError, match="nothing is there"):
        xla_dcp.hf.from_pretrained(str(tmp_path / "absent"))
    weights = weights_in(folder)
    del weights["model.layers.0.block_sparse_moe.experts.4.w2.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with pytest.raises(StateMismatchError, match=r"down_proj' was saved as \[10, 16, 24\]"):
        xla_dcp.hf.from_pretrained(folder)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": {"bits": 4}}))
    with pytest.raises(CheckpointError, match="is quantised"):
        xla_dcp.hf.from_pretrained(folder)
    xla_dcp.save({"net": model}, tmp_path / "saved")
    with pytest.raises(StateMismatchError, match="nothing under 'model', but holds 'net'"):
        xla_dcp.hf.export(tmp_path / "saved", tmp_path / "out", config=model.config)
    other = tiny("mixtral", vocab_size=62).config
    with pytest.raises(StateMismatchError, match=r"is \[61, 16\], and not \[62, 16\]"):
        xla_dcp.hf.export(tmp_path / "saved", tmp_path / "out", config=other, key="net")
    assert not (tmp_path / "out").exists()


def test_the_weights_are_those_that_transformers_would_take(tmp_path):
    old, new = tiny("llama", initializer_range=1.0), tiny("llama")
    xla_dcp.save(old, tmp_path)
    with pytest.warns(CheckpointWarning, match="still means the checkpoint"):
        xla_dcp.hf.export(tmp_path, tmp_path, config=old.config, key=None)
    new.save_pretrained(tmp_path)
    assert_same_model(xla_dcp.hf.from_pretrained(tmp_path), new)


def test_computed_buffers_keep_their_precision_in_a_narrow_model(tmp_path):
    config = transformers.GPTJConfig(vocab_size=64, n_embd=16, n_layer=1, n_head=2, rotary_dim=8)
    (model := transformers.GPTJForCausalLM(config)).save_pretrained(tmp_path)
    expected = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_same_model(xla_dcp.hf.from_pretrained(tmp_path, dtype=torch.bfloat16), expected)


def test_a_new_weight_that_the_model_does_not_initialise_is_warned_of(tmp_path):
    class Scaled(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.scale = torch.nn.Parameter(torch.ones(2))

    tiny("llama").save_pretrained(tmp_path)
    with pytest.warns(CheckpointWarning, match="gives 'scale' no values"):
        model = xla_dcp.hf.from_pretrained(tmp_path, model_class=Scaled, optional="scale")
    assert model.scale.tolist() == [0, 0]


def test_prepare_may_leave_nothing_on_meta(tmp_path):
    def untie(model):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight)

    tiny("llama").save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"has untied .*'lm_head.weight'"):
        xla_dcp.hf.from_pretrained(tmp_path, prepare=untie, optional="lm_head")
    extra = torch.nn.Linear(1, 1, device="meta")
    with pytest.raises(CheckpointError, match=r"has added or removed .*'extra.weight'"):
        xla_dcp.hf.from_pretrained(tmp_path, prepare=lambda one: one.add_module("extra", extra))


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_models_from_the_hub(tmp_path, name):
    model = xla_dcp.hf.from_pretrained(name)
    expected = type(model).from_pretrained(name)
    inputs = {"input_ids": WORDS} | ({"decoder_input_ids": WORDS} if "t5" in name else {})
    assert_same_model(model, expected)
    assert torch.equal(model(**inputs).logits, expected(**inputs).logits)
    assert_same_model(xla_dcp.hf.from_pretrained(name), expected)  # Now from transformers' cache.
    xla_dcp.save({"model": model}, tmp_path / "saved")
    xla_dcp.hf.export(tmp_path / "saved", tmp_path / "out", config=model.config)
    again = type(model).from_pretrained(tmp_path / "out")
    assert torch.equal(again(**inputs).logits, expected(**inputs).logits)
    assert sum(map(torch.numel, weights_in(tmp_path / "out").values())) == model.num_parameters()

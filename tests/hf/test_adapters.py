"""peft's adapters through `Trainable` and `export`, against peft's own saving and loading."""

import peft
import pytest
import torch
import transformers
from torch.distributed.fsdp import fully_shard

import xla_dcp
import xla_dcp.hf
from tests.hf.test_models import WORDS, tiny, weights_in
from tests.support.tensors import assert_same
from xla_dcp import CheckpointError, CheckpointWarning, StateMismatchError, Trainable

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ADAPTERS = {
    "plain": {},
    "dora": {"use_dora": True, "bias": "all", "modules_to_save": ["norm"]},
    "embeddings": {"target_modules": ["embed_tokens", "o_proj"], "lora_bias": False},
    "tokens": {"trainable_token_indices": [3, 4]},
    "ia3": None,
}


@pytest.mark.parametrize("wrap", [xla_dcp.Trainable, lambda model: model], ids=["part", "whole"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_peft_loads_an_exported_adapter(tmp_path, kind, wrap):
    def base():
        return tiny("llama", tie_word_embeddings=False, attention_bias=True)

    def config():
        if ADAPTERS[kind] is None:
            return peft.IA3Config(task_type="CAUSAL_LM")
        return peft.LoraConfig(task_type="CAUSAL_LM", r=2, **ADAPTERS[kind])

    model = peft.get_peft_model(base(), config(), "tuned").eval()
    for parameter in filter(lambda x: x.requires_grad, model.parameters()):
        parameter.data += torch.randn_like(parameter) / 3
    xla_dcp.save({"model": wrap(model)}, tmp_path / "saved")
    with pytest.raises(CheckpointError, match=r"pass config=model\.peft_config"):
        xla_dcp.hf.export(tmp_path / "saved", tmp_path / "ours", config=model.config)
    xla_dcp.hf.export(tmp_path / "saved", tmp_path / "ours", config=model.peft_config)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_same(weights_in(tmp_path / "ours"), weights_in(tmp_path / "tuned"))
    loaded = peft.PeftModel.from_pretrained(base(), tmp_path / "ours")
    assert torch.equal(loaded(WORDS).logits, model(WORDS).logits)
    assert not torch.allclose(loaded(WORDS).logits, base()(WORDS).logits, atol=1e-4)


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | settings)


def trained(model):
    for parameter in filter(lambda x: x.requires_grad, model.parameters()):
        parameter.data += torch.randn_like(parameter) / 3
    return model.eval()


def assert_same_logits(model, expected):
    assert torch.equal(model.eval()(WORDS).logits, expected.eval()(WORDS).logits)


@pytest.fixture
def base(tmp_path):
    """Loads it, and leaves the generator as `seed` says."""

    def load(seed=0, kind=transformers.AutoModelForCausalLM):
        torch.manual_seed(seed)
        return kind.from_pretrained(tmp_path / "base")

    tiny("llama", tie_word_embeddings=False).save_pretrained(tmp_path / "base")
    return load


def test_frozen_and_inactive_adapters_are_saved(base, tmp_path):
    def build(seed):
        model = peft.get_peft_model(base(seed), lora())
        model.add_adapter("other", lora())
        return model

    (model := trained(build(0))).set_adapter("other")
    xla_dcp.save({"model": Trainable(trained(model))}, tmp_path / "saved")
    xla_dcp.restore({"model": Trainable(resumed := build(1))}, tmp_path / "saved")
    assert_same(resumed.state_dict(), model.state_dict())
    places = tmp_path / "saved", tmp_path / "out"
    xla_dcp.hf.export(*places, config=model.peft_config, adapter="default")
    model.set_adapter("default")
    assert_same_logits(peft.PeftModel.from_pretrained(base(1), tmp_path / "out"), model)


def test_a_new_head_resumes_with_any_seed(base, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    model, resumed = (peft.get_peft_model(base(n, kind), lora(task_type="SEQ_CLS")) for n in (0, 1))
    xla_dcp.save({"model": Trainable(trained(model))}, tmp_path / "saved")
    xla_dcp.restore({"model": Trainable(resumed)}, tmp_path / "saved")
    assert_same(resumed.state_dict(), model.state_dict())


def test_a_merge_for_an_evaluation_loses_nothing(base, tmp_path):
    model = trained(peft.get_peft_model(base(), lora()))
    xla_dcp.save(state := {"model": Trainable(model)}, tmp_path / "saved")
    model.merge_adapter()
    with pytest.warns(CheckpointWarning, match="would apply it twice"):
        state["model"].state_dict()
    model.unmerge_adapter()
    with pytest.warns(CheckpointWarning, match="saved from now on"):
        xla_dcp.save(state, tmp_path / "saved")
    xla_dcp.restore({"model": (resumed := peft.get_peft_model(base(), lora()))}, tmp_path / "saved")
    assert_same(resumed.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "settings", [{}, {"target_modules": ["embed_tokens"]}, {"trainable_token_indices": [62]}]
)
def test_resized_embeddings_are_exported(base, tmp_path, settings):
    def larger(seed):
        (model := base(seed)).resize_token_embeddings(70, mean_resizing=False)
        return model

    model = trained(peft.get_peft_model(larger(0), lora(**settings)))
    xla_dcp.save({"model": model}, tmp_path / "saved")
    xla_dcp.hf.export(tmp_path / "saved", tmp_path / "out", config=model.peft_config)
    assert_same_logits(peft.PeftModel.from_pretrained(larger(1), tmp_path / "out"), model)


def test_an_adapter_that_transformers_has_added_is_exported_for_peft(base, tmp_path):
    (model := base()).add_adapter(lora())
    xla_dcp.save({"model": Trainable(trained(model))}, tmp_path / "saved")
    xla_dcp.hf.export(tmp_path / "saved", tmp_path / "base", config=model.peft_config)
    assert_same_logits(base(), model)
    with pytest.warns(CheckpointWarning, match="adapter in .* is not applied"):
        bare = xla_dcp.hf.from_pretrained(tmp_path / "base")
    assert_same_logits(peft.PeftModel.from_pretrained(bare, tmp_path / "base"), model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"r": 4}, "has the rank 2, and not 4"),
        ({"use_dora": True}, "use_dora=True"),
        ({"target_modules": ["q_proj"]}, "v_proj' is not among"),
    ],
)
def test_another_adapters_config_is_refused(base, tmp_path, settings, message):
    xla_dcp.save({"model": peft.get_peft_model(base(), lora())}, tmp_path / "saved")
    with pytest.raises(StateMismatchError, match=message):
        xla_dcp.hf.export(tmp_path / "saved", tmp_path / "out", config=lora(**settings))
    assert not (tmp_path / "out").exists()


def _tune_under_fsdp2(rank, folder):
    torch.manual_seed(rank)
    model = xla_dcp.hf.from_pretrained(folder / "base", prepare=fully_shard)
    model = peft.get_peft_model(model, lora())
    for name, part in model.named_modules():
        if name.endswith(("lora_A.default", "lora_B.default")):
            fully_shard(part)
    before = model(WORDS).logits.tolist()
    model(WORDS + rank, labels=WORDS).loss.backward()
    torch.optim.AdamW(model.parameters(), 0.1).step()
    xla_dcp.save({"model": Trainable(model)}, folder / "saved")
    if rank == 0:
        xla_dcp.hf.export(folder / "saved", folder / "out", config=model.peft_config)
    return before, model(WORDS).logits.tolist()


@pytest.mark.slow
def test_an_adapter_on_a_base_that_was_streamed_into_fsdp2(workers, base, tmp_path):
    tuned = workers.run(2, _tune_under_fsdp2, tmp_path)
    exported = peft.PeftModel.from_pretrained(base(), tmp_path / "out")
    assert tuned == [(base()(WORDS).logits.tolist(), exported(WORDS).logits.tolist())] * 2
    assert tuned[0][0] != tuned[0][1]

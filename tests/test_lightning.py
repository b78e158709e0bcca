"""Real Trainers. They run in workers, because Lightning changes the process that it runs in."""

import os
import warnings
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest
import torch

import xla_dcp
from tests.support.tensors import assert_same
from xla_dcp import CheckpointError, CheckpointNotFoundError, CheckpointWarning

BATCHES = 2


@pytest.fixture
def run(plain_xla_workers):
    return lambda function, *args: plain_xla_workers.run(1, function, *args, group=False)[0]


@contextmanager
def isolated(**environment):
    # Every Trainer asks torch_xla for the TPU's type, which it may not look up in tests.
    environment["TPU_ACCELERATOR_TYPE"] = "v4-8"
    with mock.patch.dict(os.environ, environment), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Lightning has advice on every small model.
        warnings.simplefilter("error", CheckpointWarning)
        yield


@cache
def model_class():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, width=3):
            super().__init__()
            self.save_hyperparameters()
            torch.manual_seed(0)
            self.net = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Linear(width, 1))
            self.devices_seen = set()

        def training_step(self, batch):
            self.devices_seen.add(batch.device.type)
            self.log("score", [2.0, 0.0, 3.0, 1.0][self.current_epoch], batch_size=1)
            return (self.net(batch) - 1).square().mean()

        def train_dataloader(self):
            data = torch.linspace(-1, 1, 16 * BATCHES).reshape(-1, 4)
            return torch.utils.data.DataLoader(data, batch_size=4)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.05)
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)]

    return Model


def plugin(**options):
    from xla_dcp.lightning import CheckpointIO

    return CheckpointIO(**options)


def on_xla():
    """Lightning's own XLA strategy. Its accelerator counts only TPU chips, so tell it of one."""
    from lightning.pytorch.accelerators import XLAAccelerator
    from lightning.pytorch.strategies import SingleDeviceXLAStrategy

    class Accelerator(XLAAccelerator):
        is_available = staticmethod(lambda: True)
        parse_devices = staticmethod(lambda devices: devices)
        get_parallel_devices = staticmethod(lambda _: [torch.device("xla", 0)])

    return {"accelerator": Accelerator(), "strategy": SingleDeviceXLAStrategy(0)}


def fit(folder, epochs, *, device="cpu", resume=None, trainer=(), stock=False, **saving):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    options = {"accelerator": "cpu", "devices": 1, "plugins": [] if stock else [plugin()]}
    trainer = lightning.Trainer(
        max_epochs=epochs,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        callbacks=[ModelCheckpoint(folder, "{epoch}", enable_version_counter=False, **saving)],
        **options | dict(trainer) | (on_xla() if device == "xla" else {}),
    )
    trainer.fit(model := model_class()(), ckpt_path=resume)
    assert model.devices_seen == {device}
    assert trainer.global_step == epochs * BATCHES
    return {key: value.cpu().tolist() for key, value in model.state_dict().items()}


def assert_close(weights, expected):
    assert list(weights) == list(expected)
    for key, values in expected.items():
        torch.testing.assert_close(torch.tensor(weights[key]), torch.tensor(values))


def _resumed(_, folder, first, second):
    with isolated():
        straight = fit(folder / "straight", 4)
        fit(folder / "run", 2, device=first)
        return fit(folder / "run", 4, device=second, resume=folder / "run/epoch=1.ckpt"), straight


def test_a_resumed_run_equals_one_that_was_never_stopped(run, tmp_path):
    resumed, straight = run(_resumed, tmp_path, "cpu", "cpu")
    assert resumed == straight
    saved = xla_dcp.load(tmp_path / "run/epoch=3.ckpt")
    assert (tmp_path / "run/epoch=3.ckpt/.metadata").is_file()
    assert saved["hyper_parameters"] == {"width": 3}
    assert {key: value.tolist() for key, value in saved["state_dict"].items()} == straight


@pytest.mark.xla
@pytest.mark.parametrize("first, second", [("xla", "cpu"), ("cpu", "xla")])
def test_a_run_resumes_on_another_device(run, tmp_path, first, second):
    assert_close(*run(_resumed, tmp_path, first, second))


def _top_two(_, folder, save_last):
    with isolated():
        saving = {"monitor": "score", "save_top_k": 2, "save_last": save_last}
        straight = fit(folder / "straight", 4)
        fit(folder / "run", 2, **saving)
        assert fit(folder / "run", 4, resume="last", **saving) == straight


@pytest.mark.parametrize("save_last", [True, "link"])
def test_only_the_best_checkpoints_and_the_last_are_kept(run, tmp_path, save_last):
    run(_top_two, tmp_path, save_last)
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    for name, epoch in [("epoch=1", 1), ("epoch=3", 3), ("last", 3)]:
        assert xla_dcp.load(tmp_path / f"run/{name}.ckpt")["epoch"] == epoch
        assert len(os.listdir(tmp_path / f"run/{name}.ckpt")) == 2


def _from_stock_files(_, folder):
    with isolated():
        straight = fit(folder / "straight", 4)
        fit(folder / "run", 2, stock=True, save_last=True)
        assert (folder / "run/last.ckpt").is_file()
        assert fit(folder / "run", 4, resume="last", save_last=True) == straight


def test_a_run_goes_on_from_lightnings_own_files_and_replaces_them(run, tmp_path):
    run(_from_stock_files, tmp_path)
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=3.ckpt", "last.ckpt"]
    assert xla_dcp.load(tmp_path / "run/last.ckpt")["epoch"] == 3


def _under_ddp(rank, folder):
    from lightning.pytorch.utilities import rank_zero_only

    ddp = {"strategy": "ddp", "devices": 2}
    with isolated(LOCAL_RANK=str(rank)), mock.patch.object(rank_zero_only, "rank", rank):
        straight = fit(folder / "straight", 4, trainer=ddp)
        fit(folder / "run", 2, trainer=ddp, save_last=True)
        return fit(folder / "run", 4, trainer=ddp, resume="last", save_last=True), straight


def test_ddp_saves_on_one_rank_and_resumes_on_both(plain_xla_workers, tmp_path):
    for resumed, straight in plain_xla_workers.run(2, _under_ddp, tmp_path):
        assert resumed == straight
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=3.ckpt", "last.ckpt"]
    assert (tmp_path / "run/last.ckpt/.metadata").is_file()


def _sharded_strategies(_, folder):
    from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

    def save(strategy, name):
        strategy.checkpoint_io = plugin()
        strategy.save_checkpoint({"state_dict": {"w": torch.ones(2)}, "epoch": 1}, folder / name)

    with isolated():
        for name in ("a", "a"):
            save(FSDPStrategy(state_dict_type="full"), name)
        save(ModelParallelStrategy(save_distributed_checkpoint=False), "b")
        save(ModelParallelStrategy(), "sharded")
        assert {".metadata", "meta.pt"} < set(os.listdir(folder / "sharded"))
        plugin().remove_checkpoint(folder / "sharded")


def test_strategies_that_resume_without_the_plugin_get_the_file_that_they_need(run, tmp_path):
    run(_sharded_strategies, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]
    for name in "ab":
        assert torch.load(tmp_path / name, weights_only=True)["epoch"] == 1


def _from_one_file(_, folder):
    from xla_dcp.cli import main

    with isolated():
        weights = fit(folder, 1)
        assert main(["convert", str(folder / "epoch=0.ckpt"), str(folder / "file.ckpt")]) == 0
        model = model_class().load_from_checkpoint(folder / "file.ckpt")
    return {key: value.tolist() for key, value in model.state_dict().items()}, weights


def test_a_converted_checkpoint_serves_load_from_checkpoint(run, tmp_path):
    loaded, weights = run(_from_one_file, tmp_path)
    assert loaded == weights


def _call(_, method, arguments, options=()):
    with isolated():
        result = getattr(plugin(**dict(options)), method)(*arguments)
    return result and {key: type(value).__name__ for key, value in result.items()}


@pytest.mark.parametrize("name", [".temp.ckpt", "checkpoint_rank-00000001-of-00000002.pth"])
def test_lightnings_working_files_stay_files(run, tmp_path, name):
    run(_call, "save_checkpoint", ({"w": torch.ones(2)}, tmp_path / name))
    assert_same(torch.load(tmp_path / name, weights_only=True), {"w": torch.ones(2)})
    assert run(_call, "load_checkpoint", (tmp_path / name,)) == {"w": "Tensor"}
    run(_call, "remove_checkpoint", (tmp_path / name,))
    assert not os.listdir(tmp_path)


def test_a_link_is_replaced_or_removed_and_what_it_leads_to_stays(run, tmp_path):
    xla_dcp.save({"epoch": 1}, tmp_path / "best.ckpt")
    for name in ("last.ckpt", "other.ckpt"):
        (tmp_path / name).symlink_to("best.ckpt")
    run(_call, "save_checkpoint", ({"epoch": 2}, tmp_path / "last.ckpt"))
    run(_call, "remove_checkpoint", (tmp_path / "other.ckpt",))
    saved = {name: xla_dcp.load(tmp_path / name) for name in os.listdir(tmp_path)}
    assert saved == {"best.ckpt": {"epoch": 1}, "last.ckpt": {"epoch": 2}}


def test_a_failed_save_leaves_the_older_file(run, tmp_path):
    torch.save({"epoch": 1}, tmp_path / "last.ckpt")
    with pytest.raises(CheckpointError, match=r"a\.b"):
        run(_call, "save_checkpoint", ({"a.b": 1, "a": {"b": 2}}, tmp_path / "last.ckpt"))
    assert os.listdir(tmp_path) == ["last.ckpt"]
    assert xla_dcp.load(tmp_path / "last.ckpt") == {"epoch": 1}


def test_removal_leaves_other_files_and_minds_no_absence(run, tmp_path):
    xla_dcp.save({"epoch": 1}, tmp_path / "a.ckpt")
    (tmp_path / "a.ckpt/notes.txt").write_text("mine")
    for name in ("a.ckpt", "a.ckpt", "never.ckpt"):
        run(_call, "remove_checkpoint", (tmp_path / name,))
    assert list(tmp_path.rglob("*")) == [tmp_path / "a.ckpt", tmp_path / "a.ckpt/notes.txt"]


def test_a_missing_checkpoint_is_the_error_that_lightning_promises(run, tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint at") as caught:
        run(_call, "load_checkpoint", (tmp_path / "none.ckpt",))
    assert isinstance(caught.value, CheckpointNotFoundError)


class Config:
    pass


def test_objects_load_only_when_trusted_in_either_way(run, tmp_path):
    torch.save({"config": Config()}, path := tmp_path / "a.ckpt")
    assert run(_call, "load_checkpoint", (path, None, False)) == {"config": "Config"}
    assert run(_call, "load_checkpoint", (path,), {"trusted": True}) == {"config": "Config"}
    for arguments, options in [((path,), {}), ((path, None, True), {"trusted": True})]:
        with pytest.raises(CheckpointError, match="trusted=True"):
            run(_call, "load_checkpoint", arguments, options)


def _on_a_bucket(_, uri, options):
    from xla_dcp.stores.uris import open_store

    io, folder = plugin(storage_options=options), open_store(uri, options)
    folder.write("last.ckpt", b"an older file")
    io.save_checkpoint({"epoch": 2}, f"{uri}/last.ckpt")
    assert io.load_checkpoint(f"{uri}/last.ckpt") == {"epoch": 2}
    assert (folder.listing().files, folder.listing().folders) == ({}, ["last.ckpt"])
    io.remove_checkpoint(f"{uri}/last.ckpt")
    return folder.listing().folders


def test_a_checkpoint_on_a_bucket_replaces_an_object_and_is_removed(run, gcs):
    assert run(_on_a_bucket, gcs.uri, gcs.options) == []

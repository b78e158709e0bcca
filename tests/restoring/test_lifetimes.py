"""What a restore leaves behind. On XLA, a live tensor is part of the next program."""

import gc
import weakref

import pytest
import torch

import xla_dcp
from tests.support.routes import load_by


def trained():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "x": torch.ones(4)[:2]}


# DCP's default planner has cycles of its own.
@pytest.mark.parametrize("route", ["our planners", "functions"])
def test_a_dropped_state_is_freed_without_the_garbage_collector(tmp_path, route):
    xla_dcp.save(trained(), tmp_path)
    state = trained()
    tensors = [weakref.ref(state["x"]), weakref.ref(state["model"].weight)]
    gc.disable()
    try:
        load_by(route, state, tmp_path)
        del state
        assert [tensor() for tensor in tensors] == [None, None]
    finally:
        gc.enable()

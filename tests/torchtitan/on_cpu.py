"""torchtitan's own program, with the three things that it lacks on a CPU. Import this first.

They are a device module, a kernel for attention over packed documents, and a sum that gloo can do.
"""

from types import SimpleNamespace

import torch
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

utils.device_type = "cpu"
utils.get_local_device = lambda: torch.device("cpu")
utils.device_module = SimpleNamespace(
    get_device_name=lambda _: "cpu",
    get_device_properties=lambda _: SimpleNamespace(total_memory=1 << 34),
    memory_stats=lambda _: {},
    current_device=lambda: 0,
    set_device=lambda _: None,
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
    synchronize=lambda: None,
)

from torchtitan.distributed import fsdp  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402
from torchtitan.train import main  # noqa: E402


def packed_attention(query, key, value, starts, *_, scale, enable_gqa=False, **__):
    documents = torch.bucketize(torch.arange(len(query)), starts, right=True)
    mask = (documents[:, None] == documents).tril()
    heads_first = (one.transpose(0, 1).float() for one in (query, key, value))
    # With dropout, a resume that loses a generator's state shows in the weights.
    return torch.nn.functional.scaled_dot_product_attention(
        *heads_first, mask, dropout_p=0.1, scale=scale, enable_gqa=enable_gqa
    ).transpose(0, 1)


def use_plain_sums(model, original=fsdp.disable_fsdp_gradient_division):
    original(model)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)


attention.varlen_attn, fsdp.disable_fsdp_gradient_division = packed_attention, use_plain_sums
# Compiling would take most of each run.
torch.compiler.set_stance("force_eager")

if __name__ == "__main__":
    main()

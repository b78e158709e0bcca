"""A captured state in a copy that training cannot change while it is being saved."""

import copy
from dataclasses import replace

from xla_dcp.options import Staging
from xla_dcp.saving.capturing import FlatState
from xla_dcp.saving.host_copies import StagingMemory, copy_to_host
from xla_dcp.tensors.adapters import copy_on_device
from xla_dcp.tensors.base import first_of_ties


def snapshot(flat: FlatState, staging: Staging, memory: StagingMemory | None = None) -> FlatState:
    sources = {leaf.key: leaf.source for leaf in flat.leaves if leaf.source is not None}
    # Every host must make its device copies in one order, however it lists its keys.
    originals = first_of_ties(dict(sorted(sources.items())))
    keys = list(dict.fromkeys(originals.values()))
    if staging == "device":
        copies = dict(zip(keys, copy_on_device([sources[key] for key in keys]), strict=True))
    else:
        copies = copy_to_host({key: sources[key] for key in keys}, memory or StagingMemory())
    # Tied tensors share one copy, but only some of them may be parameters.
    for key, source in sources.items():
        sources[key] = copy.copy(copies[originals[key]]).described_like(source)
    return replace(flat, leaves=[replace(x, source=sources.get(x.key)) for x in flat.leaves])

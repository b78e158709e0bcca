"""Kill a Trainer again and again, and compare its end with a run that never stopped.

    python -m tests.hf.kills xla --kills 20 --hosts 2 3 4

Each life resumes with the same call, and ends with a SIGKILL to one rank or to all: at a random
moment from a random step on, or while it starts and restores.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import tempfile
import threading
import time
from multiprocessing import forkserver
from pathlib import Path

from scripts.environments import STAY_LOCAL
from tests.hf.trainer_ranks import as_launched, use_cpu
from tests.support.workers import Died, Workers

STRATEGIES = {"ddp": "plain", "fsdp2": "fsdp2", "xla": "xla"}
_STRIDE = 4


def _life(training, folder, settings, has_tier, kill):
    import torch.distributed as dist

    if has_tier:
        local = {"local": f"{folder}-host{dist.get_rank()}", "local_every": 1}
        settings = settings | {"options": local}
    trainer = training.trainer(folder, **settings)
    if kill is not None:
        dist.all_gather_object(pids := [None] * dist.get_world_size(), os.getpid())
        killer, victims, steps, delay = kill
        timer = threading.Timer(delay, _kill, [[pids[rank] for rank in victims]])
        if dist.get_rank() == killer:
            trainer.add_callback(_starting(training, timer, steps)) if steps else timer.start()
    trainer.train("auto")
    time.sleep(0 if kill is None else 60)
    outcome = training.outcome(trainer)
    return outcome.step, outcome.losses, {k: v.tobytes() for k, v in outcome.weights.items()}


def _starting(training, timer, steps):
    class Start(training.At):
        def on_train_begin(self, args, state, control, **kwargs):
            self.step = min(state.global_step + steps, state.max_steps)
            if state.global_step == state.max_steps:
                timer.start()

    return Start(None, lambda _: timer.start())


def _kill(pids):
    for pid in sorted(pids, key=lambda pid: pid == os.getpid()):
        os.kill(pid, signal.SIGKILL)


def _on_pod(_, *arguments):
    from tests.hf import training

    return _life(training, *arguments)


def _launch(strategy, size, *arguments):
    if strategy == "xla":
        from tests.pod.hosts import Pod

        return Pod().outcomes(size, _on_pod, *arguments)
    pool = Workers(use_cpu)
    try:
        return pool.outcomes(size, as_launched, size, _life, arguments)
    finally:
        pool.close()


def _finish(strategy, size, *arguments):
    for result in (results := _launch(strategy, size, *arguments, None)):
        if isinstance(result, BaseException):
            raise result
    return results


def run(strategy, kills, hosts, has_tier, seed, folder):
    from xla_dcp.manager.steps import survey
    from xla_dcp.stores.uris import open_store

    chance, figures = random.Random(seed), {"kills": 0, "left a save half done": 0}
    settings = {"strategy": STRATEGIES[strategy], "max_steps": 2 * kills + _STRIDE}
    settings |= {"save_total_limit": 2} | ({} if strategy == "xla" else {"eval_strategy": "epoch"})
    expected = _finish(strategy, hosts[0], f"{folder}/whole", settings, False)[0]
    newest = set()
    for life in range(kills):
        size = hosts[life % len(hosts)]
        killer, steps = chance.randrange(size), chance.randint(0, _STRIDE)
        # The pod ends a host that is left alone, and takes that for a fault of the program.
        victims = range(size) if strategy == "xla" or chance.random() < 0.5 else [killer]
        kill = killer, list(victims), steps, chance.uniform(0, 0.1 if steps else 0.5)
        results = _launch(strategy, size, f"{folder}/killed", settings, has_tier, kill)
        if not isinstance(results[killer], Died):
            raise AssertionError(f"life {life} was not killed") from results[killer]
        found = survey(open_store(f"{folder}/killed/_checkpoints", None)).steps
        figures["kills"] += 1
        figures["left a save half done"] += any(info.state == "incomplete" for info in found)
        newest |= {max((info.step for info in found if info.is_good), default=0)}
    results = _finish(strategy, hosts[-1], f"{folder}/killed", settings, has_tier)
    figures["different newest steps"], figures["last step"] = len(newest - {0}), results[0][0]
    return figures | {"bit-identical": all(result == expected for result in results)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("strategy", choices=STRATEGIES)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument(
        "--hosts", type=int, nargs="+", default=[2], help="lives take these in turn"
    )
    parser.add_argument("--tier", action="store_true", help="save every step to a local tier too")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ.update(STAY_LOCAL)
    if options.strategy != "xla":
        use_cpu(0)
    # Each life is forked from a process that has imported all of this.
    modules = [
        "tests.hf.training",
        "xla_dcp.hf.trainer",
        "transformers.models.llama.modeling_llama",
    ]
    multiprocessing.set_forkserver_preload(modules)
    forkserver.ensure_running()
    with tempfile.TemporaryDirectory() as folder:
        choices = options.strategy, options.kills, options.hosts, options.tier, options.seed
        figures = run(*choices, Path(folder))
    print(json.dumps(figures))
    return not figures["bit-identical"]


if __name__ == "__main__":
    raise SystemExit(main())

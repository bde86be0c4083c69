"""Both trainers on two real processes, against their own `DistributedDataParallel`."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

from trainer_runs import IN_SWEEP


def transformers_on_this_rank(folder):
    from test_transformers_trainer import assert_same_runs, train, trainer_for

    import graphkiln

    settings = {"ddp_backend": "gloo", "per_device_train_batch_size": 2, "save_strategy": "no"}
    compiled = train(graphkiln.compile_trainer(trainer_for(folder, **settings), dynamic=True))
    assert compiled.accelerator.num_processes == 2
    assert_same_runs(compiled, train(trainer_for(folder, **settings)))


def lightning_on_this_rank(folder):
    from test_lightning_trainer import assert_same_runs, fit

    warnings.filterwarnings("error", ".*cannot make one")
    compiled, plain = (fit(folder, compiles, strategy="ddp", devices=2) for compiles in (True, False))
    assert compiled.world_size == 2
    assert_same_runs(compiled, plain)


@IN_SWEEP
def test_two_ranks_train_as_the_plain_trainers_do(tmp_path):
    paths = os.pathsep.join([str(Path(__file__).parents[1] / "support"), *sys.path])
    for name in ("transformers", "lightning"):
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*launch, "--nproc-per-node=2", __file__, f"{name}_on_this_rank", tmp_path]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}, check=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])

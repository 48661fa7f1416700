"""PyTorch's ``torchrun``."""

import sys
from collections.abc import Mapping

from pytest_ortrocm.launch.launchers.base import Launcher, Layout


class Torchrun(Launcher):
    module = "torch.distributed.run"
    rank_number_variables = ("RANK",)
    install_hint = "install torch"

    def command(self, layout: Layout, rank: list[str], env: Mapping[str, str]) -> list[str]:
        # Every option that decides the ranks is spelled out, because PET_ variables would fill in the others.
        return [
            *(sys.executable, "-m", str(self.module)),
            f"--nnodes={len(layout.hosts)}",
            f"--node_rank={layout.node}",
            f"--nproc_per_node={layout.local_ranks}",
            "--rdzv_backend=static",
            "--rdzv_endpoint=",
            f"--master_addr={layout.address}",
            f"--master_port={layout.port}",
            "--max_restarts=0",
            "--monitor_interval=0.05",
            "--no_python",
            *rank,
        ]


LAUNCHER = Torchrun()

"""Ranks that share a model run one rank's drafts."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import zoo

pytest.importorskip("transformers.distributed.pipeline_parallel")


@pytest.mark.parametrize("setting", ["tp_size", "pp_size"])
def test_two_gloo_ranks_give_plains_tokens(setting, tmp_path):
    zoo.build().save_pretrained(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(zoo.__file__).with_name("ranks_program.py"), tmp_path, setting]
    ranks = [subprocess.Popen(command, env=shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

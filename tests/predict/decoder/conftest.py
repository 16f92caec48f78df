import json

import pytest

GPT = {"model_type": "gpt2", "n_embd": 4096, "n_layer": 16, "n_head": 32, "n_positions": 2048}


@pytest.fixture
def config(tmp_path):
    def write(name="config.json", **changes):
        (tmp_path / name).write_text(json.dumps(GPT | changes))
        return tmp_path / name

    return write


@pytest.fixture
def gpus(tmp_path):
    def write(count=64, kind="a100-80gb", bandwidth="800Gbit/s", more="per_host = 8"):
        path = tmp_path / "cluster.toml"
        path.write_text(f'[network]\nbandwidth = "{bandwidth}"\n[[device]]\nkind = "{kind}"\ncount = {count}\n{more}\n')
        return path

    return write

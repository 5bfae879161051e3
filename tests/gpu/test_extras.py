import tomllib
from pathlib import Path


def test_flash_attn_gets_a_torch_that_it_builds_with():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert "torch<2.14" in project["optional-dependencies"]["flash-attn"]

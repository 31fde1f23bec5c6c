import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from luciola import datasets
from luciola.cli._app import app
from luciola.datasets._records import encode
from luciola.ffrecord.utils import dump


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HFAI_DATASETS_DIR", str(tmp_path / "root"))
    (tmp_path / "[raw]/query_images").mkdir(parents=True)
    for name in "blue", "red":
        Image.new("RGB", (200, 200), name).save(tmp_path / f"[raw]/query_images/{name}.png")

    def run(*arguments, status=0):
        result = CliRunner().invoke(app, ["data", *arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    yield run
    datasets.set_data_dir(None)


def test_convert_list_info_and_verify(run, tmp_path):
    folder = tmp_path / "root/ISC2021/query.ffr"
    assert run("convert", "isc2021", "[raw]", "--json") == [{"path": str(folder), "records": 2}]
    rows = run("list", "--json")
    assert (len(rows), [row["name"] for row in rows if row["present"]]) == (22, ["ISC2021"])
    assert not any(row["present"] for row in run("list", "--json", "--data-dir", "elsewhere"))
    assert "full" in run("list")
    (facts,) = run("info", "ISC2021", "--json", "--sheet", "sheet.png")
    assert (facts["content"], facts["records"]) == ("images", 2)
    with Image.open("sheet.png") as sheet:
        assert [sheet.getpixel((x, 80)) for x in (80, 240)] == [(0, 0, 255), (255, 0, 0)]
    assert "no damage" in run("verify", "ISC2021")

    shard = folder / "PART_00000.ffr"
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    (problem,) = run("verify", str(folder), "--json", status=1)["problems"]
    assert problem.startswith(f"{shard}: record 1 ")
    shard.unlink()
    assert "has 0 of its 1 shards" in run("verify", "ISC2021", status=1)
    run("convert", "ISC2021", "[raw]")
    run("verify", "ISC2021")


def test_tables_and_arrays(run, tmp_path):
    (tmp_path / "[raw]/a.csv").write_text("date,OT\n2020-01-01,1\n")
    run("convert", "LTSF", "[raw]")
    assert run("info", "LTSF", "--json")[0]["records"] == run("verify", "LTSF", "--json")["records"] == 1
    assert "no images" in run("info", "LTSF", "--sheet", "sheet.png", status=1)
    dump([encode((np.full((32, 32, 3), 7, np.uint8), 0))], "a.ffr", 1)
    run("info", "a.ffr", "--sheet", "sheet.png")
    with Image.open("sheet.png") as sheet:
        assert sheet.getpixel((80, 80)) == (7, 7, 7)


def test_pack_and_unpack(run, tmp_path):
    assert "Packed 2 files" in run("pack", "[raw]", "a.ffr")
    assert "packed folder" in run("info", "a.ffr", "--sheet", "sheet.jpg")
    run("unpack", "a.ffr", "out")
    assert (tmp_path / "out/query_images/red.png").read_bytes() == (
        tmp_path / "[raw]/query_images/red.png"
    ).read_bytes()
    assert "not an empty folder" in run("unpack", "a.ffr", "out", status=1)


def test_mistakes_get_one_line(run):
    assert "[raw] does not hold" in run("convert", "ADE20k", "[raw]", status=1)
    assert "luciola data convert ImageNet RAW_DIR" in run("download", "ImageNet", status=1)
    assert "no file, folder or data set" in run("info", "nothing", status=1)
    assert "must end in .ffr" in run("pack", "[raw]", "a.zip", status=1)


def test_no_command_imports_torch(run):
    code = """
import sys
from luciola.cli._app import app
for command in "convert ISC2021 [raw]", "list", "info ISC2021 --sheet a.png", "verify ISC2021", "pack [raw] a.ffr":
    assert not app(["data", *command.split()], standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_a_link_that_leads_back_counts_nothing_twice(run, tmp_path):
    dump([b"a", b"b"], tmp_path / "shards", 2)
    (tmp_path / "shards/again").symlink_to(".")
    assert run("verify", "shards", "--json") == {"files": 2, "records": 2, "problems": []}

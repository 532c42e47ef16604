"""A run's folder can be moved, and can't be corrupted. Never rewrite those in `data`: they stand for users'."""

import errno
import io
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pdajax
from pdajax._cli import folder as files
from pdajax._cli.main import main
from pdajax._io.atomic import atomic_write
from support import ROOT

DATA = ROOT / "tests/data"
# The shapes of the release's saved regression, so that one compilation serves every test here.
SHORT = "certify = false\n[model]\nnum_particles = 16\nlambda1 = 0.02\n[solver]\nname = 'mfld'\nnum_steps = 4\n"


def begin(place, out, *options):
    data = ["--data", str(place / "shops.csv"), "--target", "rent"]
    return main(["run", str(place / "c.toml"), *data, "--out", str(out), *options])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    place = tmp_path_factory.mktemp("project")
    shutil.copy(DATA / "shops.csv", place)
    (place / "c.toml").write_text(SHORT)
    assert begin(place, place / "runs/r") == 0
    return place


@pytest.fixture
def project(finished, tmp_path, monkeypatch):
    """A copy, in the working directory, of a folder with `shops.csv` and a finished run `runs/r`."""
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "copy"))
    return Path.cwd()


def edit(path, old, new):
    text = Path(path).read_text(encoding="utf-8")
    assert old in text
    Path(path).write_text(text.replace(old, new), encoding="utf-8")


def steps(folder):
    return pdajax.load(Path(folder, files.CHECKPOINT))["state"]["step"]


def predictions(capsys, folder, table=DATA / "shops.csv"):
    capsys.readouterr()
    assert main(["predict", str(folder), str(table)]) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out), dtype={"kind": str})


@pytest.mark.parametrize("folder", ["run-format-1", "release-1/run-rent"])
def test_a_folder_of_the_release_predicts_as_it_did(folder, capsys):
    expected = pd.read_csv(DATA / "release-1" / f"{Path(folder).name}.csv", dtype={"kind": str})
    pd.testing.assert_frame_equal(predictions(capsys, DATA / folder), expected, rtol=1e-5, atol=2e-6)  # float32


def test_a_folder_of_the_release_resumes_with_its_saved_encoding(tmp_path, capsys):
    """Today a column of ids is left out, and two spellings of a town are one level. Then they weren't."""
    folder = shutil.copytree(DATA / "release-1/run-rent", tmp_path / "a/b")
    shutil.copy(DATA / "shops.csv", tmp_path)
    for path in tmp_path / "shops.csv", folder / files.MODEL:
        edit(path, "Graz", "bern")
    edit(folder / files.CONFIG, "num_steps = 4", "num_steps = 8")
    assert main(["run", "--resume", str(folder)]) == 0 and steps(folder) == 8
    assert "3 levels: 'Bern', 'bern', 'Köln'" in capsys.readouterr().out
    edit(folder / files.CONFIG, "scale = 10.0", "scale = 5.0")
    assert main(["run", "--resume", str(folder)]) == 2 and "model.scale" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["run-cost", "run-parcel"])
def test_a_folder_of_the_second_release_predicts_as_it_did_and_resumes_on_its_own_rows(name, tmp_path, capsys):
    """It trained on a row of totals, split repeated rows apart, and read `5 kg` as a level."""
    place = shutil.copytree(DATA / "release-2", tmp_path / "copy")
    found, expected = predictions(capsys, place / name, place / "orders.csv"), pd.read_csv(place / f"{name}.csv")
    pd.testing.assert_frame_equal(found, expected, rtol=1e-5, atol=2e-6)  # float32
    before = pdajax.load(place / name / files.CHECKPOINT)["trace"]["risk"]
    for more in 5, 6:  # the second time, from the folder as this release wrote it
        edit(place / name / files.CONFIG, f"num_steps = {more - 1}", f"num_steps = {more}")
        assert main(["run", "--resume", str(place / name)]) == 0 and steps(place / name) == more
    after = pdajax.load(place / name / files.CHECKPOINT)["trace"]["risk"]
    assert (after[:4] == before).all() and after[-1] < 2 * before[-1]


def test_a_copied_folder_resumes_on_its_own_copy_of_the_data(project, capsys):
    edit("runs/r/config.toml", "num_steps = 4", "num_steps = 8")
    assert main(["run", "--resume", "runs/r"]) == 0 and steps("runs/r") == 8
    edit("shops.csv", "134.7", "134.8")
    assert main(["run", "--resume", "runs/r"]) == 2 and "have changed" in capsys.readouterr().err


def test_a_folder_finds_data_that_moved_apart_from_it(project, capsys):
    assert begin(project, "runs/s") == 0
    moved = str(shutil.move("runs/s", project.parent / "moved"))
    assert main(["run", "--resume", moved]) == 0
    Path("shops.csv").rename("renamed.csv")
    assert main(["run", "--resume", moved]) == 2 and "--data" in capsys.readouterr().err
    assert main(["run", "--resume", moved, "--data", "renamed.csv"]) == 0


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [("scale = 10.0", "scale = 5.0", "model.scale"), ("seed = 0", "seed = 1", "seed"), ("mfld", "efp", "solver.name")],
)
def test_an_edited_config_is_refused_by_its_key_and_leaves_predictions_alone(old, new, key, project, capsys):
    before = predictions(capsys, "runs/r")
    edit("runs/r/config.toml", old, new)
    assert main(["run", "--resume", "runs/r"]) == 2 and f"{key} was" in capsys.readouterr().err
    pd.testing.assert_frame_equal(predictions(capsys, "runs/r"), before)


def test_a_live_run_keeps_its_folder(project, capsys):
    before = Path("runs/r/checkpoint.npz").read_bytes()
    with files.held(Path("runs/r")):
        assert begin(project, "runs/r", "--overwrite") == main(["run", "--resume", "runs/r"]) == 2
    assert capsys.readouterr().err.count("Another run is using") == 2
    assert Path("runs/r/checkpoint.npz").read_bytes() == before


def test_the_particles_of_one_run_are_never_paired_with_the_scaling_of_another(project, capsys):
    edit("shops.csv", "134.7", "934.7")
    assert begin(project, "runs/s") == 0
    shutil.copy("runs/r/checkpoint.npz", "runs/s")
    assert main(["predict", "runs/s", "shops.csv"]) == main(["run", "--resume", "runs/s"]) == 2
    assert capsys.readouterr().err.count("from different runs") == 2


def test_a_damaged_record_is_named(project, capsys):
    edit("runs/r/model.json", '"columns"', '"colum')
    assert main(["predict", "runs/r", "shops.csv"]) == 2 and "model.json is damaged" in capsys.readouterr().err


def test_what_a_killed_writer_left_is_cleared(project):
    draft, users = Path(f"runs/r/.checkpoint.npz.{'0' * 32}.tmp"), Path("runs/r/.checkpoint.npz.mine.tmp")
    users.touch()
    for write in lambda: main(["run", "--resume", "runs/r"]), lambda: pdajax.save("runs/r/checkpoint.npz", np.ones(1)):
        draft.touch()
        write()
        assert not draft.exists() and users.exists()


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_saving_keeps_the_mode(mode, tmp_path):
    (path := tmp_path / "a.npz").touch()
    path.chmod(mode)
    pdajax.save(path, np.ones(1))
    assert stat.S_IMODE(path.stat().st_mode) == mode and pdajax.load(path) == 1


def test_a_full_disk_names_the_file_and_leaves_nothing(tmp_path):
    with pytest.raises(OSError, match=r"No space.*a\.npz'"), atomic_write(tmp_path / "a.npz"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert not list(tmp_path.iterdir())

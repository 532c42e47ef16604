"""A run's folder can be moved, and can't be corrupted. Never rewrite those in `data`: they stand for users'."""

import errno
import io
import itertools
import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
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


def assert_predicts_as_saved(capsys, folder, table):
    expected = pd.read_csv(folder.with_suffix(".csv"))
    pd.testing.assert_frame_equal(predictions(capsys, folder, table), expected, rtol=1e-5, atol=2e-6)  # float32


@pytest.mark.parametrize("name", ["run-cost", "run-parcel"])
def test_a_folder_of_the_second_release_predicts_as_it_did_and_resumes_on_its_own_rows(name, tmp_path, capsys):
    """It trained on a row of totals, split repeated rows apart, and read `5 kg` as a level."""
    place = shutil.copytree(DATA / "release-2", tmp_path / "copy")
    assert_predicts_as_saved(capsys, place / name, place / "orders.csv")
    before = pdajax.load(place / name / files.CHECKPOINT)["trace"]["risk"]
    for more in 5, 6:  # the second time, from the folder as this release wrote it
        edit(place / name / files.CONFIG, f"num_steps = {more - 1}", f"num_steps = {more}")
        assert main(["run", "--resume", str(place / name)]) == 0 and steps(place / name) == more
    after = pdajax.load(place / name / files.CHECKPOINT)["trace"]["risk"]
    assert (after[:4] == before).all() and after[-1] < 2 * before[-1]


@pytest.mark.parametrize("name", ["run-rent", "run-town"])
def test_a_folder_of_the_third_release_predicts_as_it_did_and_resumes_with_its_rare_levels(name, tmp_path, capsys):
    place = shutil.copytree(DATA / "release-3", tmp_path / "copy")
    assert_predicts_as_saved(capsys, place / name, place / "leases.csv")
    before = pdajax.load(place / name / files.CHECKPOINT)["trace"]["risk"]
    edit(place / name / files.CONFIG, "num_steps = 4", "num_steps = 8")
    for _ in range(2):  # the second time, from the folder as this release wrote it
        assert main(["run", "--resume", str(place / name)]) == 0 and "'sublet'" in capsys.readouterr().out
    after = pdajax.load(place / name / files.CHECKPOINT)["trace"]["risk"]
    assert len(after) == 8 and (after[:4] == before).all() and after[-1] < 2 * before[-1]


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
    for name in files.CHECKPOINT, files.NETWORK:
        shutil.copy(Path("runs/r", name), "runs/s")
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


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != files.LOCK}


def assert_refused(capsys, message, *arguments):
    before = contents()
    capsys.readouterr()
    assert main(list(arguments)) == 2 and message in capsys.readouterr().err and contents() == before


@pytest.mark.parametrize("name", ["config.toml", "model.json", "metrics.json", "checkpoint.npz"])
def test_a_run_replaces_no_file_that_a_run_did_not_write(name, project, capsys):
    Path("mine").mkdir()
    Path("mine", name).write_text('{"format": 2}')
    arguments = "run", "c.toml", "--data", "shops.csv", "--target", "rent", "--out", "mine", "--overwrite"
    assert_refused(capsys, f"{name} is not a file that a run wrote", *arguments)


def test_a_run_replaces_no_file_that_it_reads(project, capsys):
    Path("link.toml").hardlink_to("runs/r/config.toml")
    for config in "runs/r/config.toml", "link.toml":
        assert_refused(capsys, "is an input", "run", config, "--data", "shops.csv", "--out", "runs/r", "--overwrite")
    shutil.copy("shops.csv", "runs/r/sweep.csv")
    Path("s.toml").write_text(SHORT + "[sweep]\nscale = [1, 2]")
    arguments = "--data", "runs/r/sweep.csv", "--target", "rent", "--out", "runs/r", "--overwrite"
    assert_refused(capsys, "is an input", "run", "s.toml", *arguments)
    assert main(["run", "c.toml", *arguments]) == 0  # which writes no sweep.csv
    assert Path("runs/r/sweep.csv").read_bytes() == Path("shops.csv").read_bytes()


@pytest.mark.parametrize(
    "out",
    ["new.csv", "link.csv", "shops.csv", "runs/r/checkpoint.npz", "runs/r/model.json", "runs/s/network.npz", "runs"],
)
def test_predictions_replace_no_input_and_no_run(out, project, capsys):
    shutil.copy("shops.csv", "new.csv")
    shutil.copytree("runs/r", "runs/s")
    Path("link.csv").symlink_to("new.csv")
    assert_refused(capsys, out, "predict", "runs/r", "new.csv", "--out", out, "--overwrite")


def test_pipes_are_read_once_and_written_to(project, capsys):
    os.mkfifo("in"), os.mkfifo("out")
    with ThreadPoolExecutor() as pool:
        pool.submit(Path("in").write_bytes, Path("shops.csv").read_bytes())
        heard = pool.submit(pd.read_csv, "out")
        assert main(["predict", "runs/r", "in", "--out", "out"]) == 0
    pd.testing.assert_frame_equal(heard.result(), predictions(capsys, "runs/r"))
    assert Path("out").is_fifo()


@pytest.mark.parametrize("name", [files.CHECKPOINT, files.ROWS])
@pytest.mark.parametrize("lost", [1, 64, 300])
def test_a_truncated_file_is_named_and_nothing_changes(name, lost, project, capsys):
    path = Path("runs/r", name)
    path.write_bytes(path.read_bytes()[:-lost])
    assert_refused(capsys, f"{name} is truncated", "run", "--resume", "runs/r")


def test_more_rows_are_other_data(project, capsys):
    Path("shops.csv").write_bytes(Path("shops.csv").read_bytes() + b"1,1,Bern,small,900\n")
    assert_refused(capsys, "have changed", "run", "--resume", "runs/r")


def test_a_model_is_shared_without_anything_about_a_row(project, capsys):
    Path("shared").mkdir()
    for name in files.CONFIG, files.MODEL, files.NETWORK:
        shutil.copy(Path("runs/r", name), "shared")
    pd.testing.assert_frame_equal(predictions(capsys, "shared"), predictions(capsys, "runs/r"))
    rows = pdajax.load("runs/r/rows.npz")
    assert len(rows["train"]) == 45 and sorted([*rows["train"], *rows["test"]]) == list(range(60))
    assert all(45 not in leaf.shape for leaf in jax.tree.leaves(pdajax.load("shared/network.npz")))
    Path("runs/r/checkpoint.npz").unlink()
    assert_refused(capsys, "has lost its checkpoint.npz", "run", "--resume", "runs/r")


def test_the_files_to_share_hold_no_path_and_no_single_cell(project, capsys):
    (private := project / "patients of Dr Who").mkdir()
    table = pd.read_csv("shops.csv", dtype={"kind": str}).replace({"town": {"Graz": "Bern"}})
    table.loc[3, "town"] = "Ann Roe 555-0101"
    table.to_csv(private / "secret.csv", index=False)
    assert main(["run", "c.toml", "--data", str(private / "secret.csv"), "--target", "rent", "--out", "r"]) == 0
    assert 3 in pdajax.load("r/rows.npz")["train"] and main(["run", "--resume", "r"]) == 0
    shared = b"".join(Path("r", name).read_bytes() for name in (files.CONFIG, files.MODEL, files.NETWORK))
    for secret in "Ann", "555-0101", "Dr Who", "secret", "c.toml", *project.parts[-2:], str(Path.home()):
        assert secret.encode() not in shared
    table.replace({"town": {"Ann Roe 555-0101": "Ulm"}}).to_csv("new.csv", index=False)
    pd.testing.assert_frame_equal(predictions(capsys, "r", "new.csv"), predictions(capsys, "r", private / "secret.csv"))


def test_a_runs_own_config_starts_a_new_run_on_its_data(project, capsys):
    assert main(["run", "runs/r/config.toml", "--out", "again"]) == 0
    pd.testing.assert_frame_equal(predictions(capsys, "again"), predictions(capsys, "runs/r"))
    Path("runs/r/source.json").write_text("[]")
    assert_refused(capsys, "source.json is damaged", "run", "--resume", "runs/r")
    Path("runs/r/source.json").unlink()
    assert_refused(capsys, "--data", "run", "runs/r/config.toml")
    assert_refused(capsys, "--data", "run", "--resume", "runs/r")
    assert main(["run", "--resume", "runs/r", "--data", "shops.csv"]) == main(["run", "--resume", "runs/r"]) == 0


def test_a_folder_of_format_3_finds_its_data_by_the_path_in_its_record_and_then_keeps_that_apart(tmp_path, capsys):
    folder, table = shutil.copytree(DATA / "release-3/run-rent", tmp_path / "r"), DATA / "release-3/leases.csv"
    edit(folder / files.MODEL, "/tmp/project/tests/data/release-3/leases.csv", str(table))
    before = predictions(capsys, folder, table)
    for _ in range(2):
        assert main(["run", "--resume", str(folder)]) == 0
        record = (folder / files.MODEL).read_text(encoding="utf-8")
        assert '"format": 4' in record and "leases" not in record
    pd.testing.assert_frame_equal(predictions(capsys, folder, table), before)


def test_a_checkpoint_that_is_open_elsewhere_does_not_stop_the_run(project, capsys, monkeypatch):
    def as_on_windows(draft, path):
        if path.name == files.CHECKPOINT and next(tries) < 8:
            raise PermissionError(errno.EACCES, "Access is denied")
        os.rename(draft, path)

    tries = itertools.count()
    monkeypatch.setattr(os, "replace", as_on_windows)
    edit("runs/r/config.toml", "num_steps = 4", "num_steps = 8")
    assert main(["run", "--resume", "runs/r"]) == 0 and steps("runs/r") == 8
    assert "checkpoint.npz was not updated" in capsys.readouterr().err


WITHOUT_FLOCK = """
import errno, fcntl, os, pathlib, signal, time
def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = flock
from pdajax._cli import folder, interrupt
with interrupt.exit_on_signal(), folder.held(pathlib.Path()):
    assert os.listdir() == [folder.LOCK]
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)
"""


def test_a_signal_frees_the_lock_where_the_system_has_none(tmp_path):
    assert subprocess.run([sys.executable, "-c", WITHOUT_FLOCK], cwd=tmp_path).returncode == 128 + signal.SIGTERM
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("lines", "count"),
    [(["1,1,Bern,small", ",,,", "2,2,Bern,small"], 3), (["1,1,Bern,small", "", "2,2,Bern,small", ",,,", ""], 3)],
)
def test_predict_answers_each_row_of_cells(lines, count, project, capsys):
    Path("new.csv").write_text("\n".join(["area,floors,town,kind", *lines]) + "\n")
    assert len(predictions(capsys, "runs/r", "new.csv")) == count


def test_predict_finds_the_header_under_a_title(project, capsys):
    Path("new.csv").write_bytes(b"Shops,to,let,in,2024\narea\n\n" + Path("shops.csv").read_bytes())
    pd.testing.assert_frame_equal(predictions(capsys, "runs/r", "new.csv"), predictions(capsys, "runs/r"))
    edit("new.csv", "town", "city")
    assert_refused(capsys, "no column 'town': the header has 'area', 'floors', 'city'", "predict", "runs/r", "new.csv")


def test_predict_takes_another_locales_file_and_guesses_no_mark(project, capsys):
    pd.read_csv("shops.csv", dtype={"kind": str}).to_csv("new.csv", sep=";", decimal=",", index=False)
    pd.testing.assert_frame_equal(predictions(capsys, "runs/r", "new.csv"), predictions(capsys, "runs/r"))
    Path("new.csv").write_text("area;floors;town;kind\n1.050;1;Bern;small\n")
    assert_refused(capsys, "--decimal", "predict", "runs/r", "new.csv")
    Path("new.csv").write_text("area,floors,town,kind\n1e39,1,Bern,small\n")
    assert_refused(capsys, "Column 'area', row 2: 1e+39", "predict", "runs/r", "new.csv")


def test_predict_keeps_the_codes_the_units_and_the_order_of_dates(project, capsys):
    table = pd.read_csv("shops.csv", dtype={"kind": str})
    days = pd.date_range("2024-01-01", periods=60).strftime("%d/%m/%Y")
    table.assign(area=table.area.map("{} m2".format), floors=days).to_csv("shops.csv", index=False)
    assert begin(project, "runs/s", "--missing", "-200") == 0
    rows = ["50 m2,01/02/2024", "50,2024-02-01", "-200,01/02/2024", ",01/02/2024"]
    Path("new.csv").write_text("area,floors,town,kind\n" + "".join(f"{row},Bern,small\n" for row in rows))
    a, b, c, d = predictions(capsys, "runs/s", "new.csv").rent
    assert a == pytest.approx(b) and c == pytest.approx(d) and abs(a - c) > 100
    edit("new.csv", "50 m2", "50 ft2")
    assert_refused(capsys, "mixes units", "predict", "runs/s", "new.csv")


def test_no_control_character_reaches_a_terminal(project, capsys, monkeypatch):
    name = "\x1b[2Jrent\x9b"
    edit("shops.csv", "rent", name)
    assert main(["run", "c.toml", "--data", "shops.csv", "--target", name, "--out", name]) == 0
    assert main(["run", "--data", name + ".csv", "--target", name]) == 2
    assert main(["predict", name, "shops.csv", "--out", "p.csv"]) == 0 and name in Path("p.csv").read_text("utf-8")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main(["predict", name, "shops.csv"]) == 0
    shown = "".join(capsys.readouterr())
    assert shown.count(r"\x1b[2Jrent\x9b") == 3 and not {"\x1b", "\x9b"} & set(shown)

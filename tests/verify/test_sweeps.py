"""Exhaustive sweeps, mostly of f16: the same code as for f32, in 65,536 steps."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import wavesmith as ws
from wavesmith import toolchain
from wavesmith.judge.verify import exhaustive
from wavesmith.judge.verify.gpu import _KeepsSubnormals, in_new_process
from wavesmith.judge.verify.subject import Subject
from wavesmith.language.functions import FUNCTIONS
from wavesmith.language.program import make_program
from wavesmith.targets import GFX942

GELU = ("gelu(x)", "--target", "gfx942", "--compute", "f16")


@pytest.fixture
def gelu(monkeypatch):
    monkeypatch.setattr(exhaustive, "ON_CPU", exhaustive.Sizes(part=2**13, run=2**12, judged=2**11))
    return ws.compile("gelu(x)", "gfx942", compute="f16")


def test_the_worst_case_is_the_true_one(gelu):
    report = gelu.verify(exhaustive=True, jobs=1)
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[np.isfinite(x)]
    with np.errstate(over="ignore"):
        reference = FUNCTIONS["gelu"].reference(x.astype(np.float64))
    ratio = np.abs(gelu.run(x=x) - reference) / (6 * 2.0**-11 * np.maximum(np.abs(reference), 1))
    assert (report.ok, report.exhaustive, report.tested) == (True, True, 2**16)
    assert report.worst.inputs == {"x": x[ratio.argmax()]}
    assert report.error_over_bound == pytest.approx(ratio.max(), abs=1e-6)


def test_pushes_find_a_worse_case(gelu):
    plain, pushed = (gelu.verify(exhaustive=True, jobs=1, push=push) for push in (False, True))
    assert pushed.tested == 5 * plain.tested
    assert plain.error_over_bound < pushed.error_over_bound <= 1


def test_one_wrong_f32_input_is_found():
    f = ws.compile("x", "gfx900", width=1)
    fault = "v_cmp_ne_u32 vcc, 0x40123457, v0\nv_cndmask_b32 v0, 0, v0, vcc\n"
    sweep = exhaustive.Sweep(f._program, Subject(f._fragment, toolchain.print_listing(fault, f._target)))
    assert sum(map(len, sweep.parts())) == 2**32
    part = next(part for part in sweep.parts() if 0x40123457 in part)
    tally, _ = exhaustive.sweep_part(sweep, part)
    assert (tally.tested, tally.misses, tally.worst.bits) == (len(part), 1, {"x": "0x40123457"})
    few = range(0x40123000, 0x40124000)
    assert [each.tally.worst for each in in_new_process(exhaustive.sweep_part, sweep, [few])] == [tally.worst]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the test runner has threads, and the pool forks
def test_a_pool_and_a_cluster_that_loses_a_worker_give_the_same_report(gelu):
    LocalCluster = pytest.importorskip("distributed").LocalCluster
    alone = gelu.verify(exhaustive=True, jobs=1)
    assert gelu.verify(exhaustive=True, jobs=2) == alone
    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": "CRITICAL"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster:
        victims = [cluster.workers[0].pid]

        def kill_one(done, total):
            if 0 < done < total / 2 and victims:
                os.kill(victims.pop(), signal.SIGKILL)

        assert gelu.verify(exhaustive=True, scheduler=cluster.scheduler_address, progress=kill_one) == alone
    assert not victims


@pytest.mark.gpu
def test_cupy_gives_the_same_report(gelu):
    pytest.importorskip("cupy")
    assert gelu.verify(exhaustive=True, device="cuda") == gelu.verify(exhaustive=True, jobs=1)


def test_a_deep_graph_can_be_sent_to_a_worker():
    program = make_program("t = x;" + "t = t * x + 1;" * 450 + "t", GFX942)
    assert pickle.loads(pickle.dumps(exhaustive.Sweep(program, None))).program == program


def test_cupy_cannot_add_its_flushing_flag():
    options = _KeepsSubnormals(("-O3",))
    options += ("-ftz=true",)
    options += ("-dlto",)
    assert options == ("-O3", "-dlto")


@pytest.mark.usefixtures("llvm")
def test_ctrl_c_leaves_no_file_no_traceback_and_no_process(tmp_path):
    import psutil

    arguments = ["verify", "x", "--target", "gfx942", "--exhaustive", "-j", "2", "-o", str(tmp_path / "report")]
    command = [sys.executable, "-m", "wavesmith", *arguments]

    def at_a_terminal():
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True, preexec_fn=at_a_terminal) as sweep:
        while len(workers := psutil.Process(sweep.pid).children()) < 2:
            assert sweep.poll() is None
            time.sleep(0.05)
        os.killpg(sweep.pid, signal.SIGINT)
        try:
            assert sweep.communicate(timeout=60)[1] == b"wavesmith: interrupted\n"
        finally:
            sweep.kill()
    assert sweep.returncode == 130
    assert not any(worker.is_running() for worker in workers)
    assert not list(tmp_path.iterdir())


def test_a_saved_listing_stands_in_for_llvm(cli, tmp_path, monkeypatch):
    path = tmp_path / "gelu.listing"
    first = cli("verify", *GELU, "--exhaustive", "--listing", path)
    assert (first.status, first.err) == (0, "100% of 65,536 inputs\n")
    monkeypatch.setenv("WAVESMITH_LLVM", str(tmp_path))
    assert cli("verify", *GELU).status == 2
    assert cli("verify", *GELU, "--exhaustive", "--listing", path) == first

    assert "other code" in cli("verify", *GELU, "--width", "4", "--listing", path).err
    saved = json.loads(path.read_text())
    for content, cause in [
        (json.dumps(saved | {"version": 2}), "version 2"),
        (json.dumps(saved | {"listing": saved["listing"][:-9]}), "has been changed"),
        ("my notes", "not a listing"),
    ]:
        path.write_text(content)
        assert cause in cli("verify", *GELU, "--listing", path).err
        assert path.read_text() == content


@pytest.mark.parametrize(
    ("expression", "options", "cause"),
    [
        ("x + y", {}, "one input"),
        ("x * a", {"scalars": "a"}, "numbers in place of a"),
        ("x", {"compute": "f64"}, "2.64"),
    ],
)
def test_what_cannot_be_swept_is_refused(expression, options, cause):
    with pytest.raises(ws.Error, match=cause):
        ws.compile(expression, "gfx942", **options).verify(exhaustive=True)


def test_a_sweep_and_samples_of_every_f16_draw_the_same_points(gelu, monkeypatch, tmp_path):
    from wavesmith.judge.verify import plot

    drawn, draw = [], plot.draw
    monkeypatch.setattr(
        plot, "draw", lambda report, profile, kind: drawn.append(profile) or draw(report, profile, kind)
    )
    report = gelu.verify(exhaustive=True, jobs=1, plot=tmp_path / "swept.PNG")
    gelu.verify(plot=str(tmp_path / "sampled.svg"))
    np.testing.assert_array_equal(*drawn)
    assert drawn[0].error_over_bound.max() == pytest.approx(report.error_over_bound, abs=1e-6)
    assert (tmp_path / "swept.PNG").read_bytes().startswith(b"\x89PNG")
    assert b"<svg" in (tmp_path / "sampled.svg").read_bytes()

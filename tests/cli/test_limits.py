"""Input that is too deep, too large or full of control characters."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import ROOT

from hedgerow.common import memory
from hedgerow.common.errors import InputError
from hedgerow.common.text import printable
from hedgerow.experiment.config import Config
from hedgerow.study.report.tables import Table

HUGE = ["9" * 20, "9" * 400, "9" * 5000, "-" + "9" * 5000, "0x" + "f" * 5000]
DEEP = ["[" * 30 + "]" * 30, "[" * 5000 + "]" * 5000, "{a=" * 5000 + "1" + "}" * 5000]
NASTY = "a\x1b[2J\x07\x08\x9b\u202e\rb"
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")


def refused(hedgerow, line):
    output = hedgerow(line, status=2)
    assert output.count("\n") == 1 and len(output) < 1000, output[:2000]
    return output


@pytest.mark.parametrize("value", HUGE + DEEP, ids=lambda value: f"{value[:3]}-{len(value)}")
def test_huge_and_deep_values_are_refused_wherever_they_stand(hedgerow, value):
    Path("run.toml").write_text(f"evaluate_every = {value}")
    Path("grid.toml").write_text(f"[grid]\nevaluate_every = [1, {value}]")
    Path("title.toml").write_text(f"title = {value}")
    for line in [
        "run run.toml",
        "sweep grid.toml",
        "sweep title.toml",
        f"run --set evaluate_every={value}",
        f"""run --set 'quorum="{value}"'""",
        f"run --set decay_after=[1,{value}]",
        f"run --byzantine={value}",
        f"run --strategy krum:f={value}",
        f"run --strategy bucketing:size={value}+mean",
        f"run --partition dirichlet:min_samples={value}",
        f"run --device cuda:{value}",
        f"sweep paper-fig3 --only seed={value}",
        f"client --id 0 --threads={value}",
        f"enroll --clients={value}",
    ]:
        refused(hedgerow, line)


def test_deep_tables_and_wide_grids_are_refused(hedgerow):
    for text in (
        "a." * 100_000 + "a = 1",
        f"[{'training.' * 50}a]",
        "[grid]\n" + "\n".join(f"k{n} = [1, 2]" for n in range(20_000)),
    ):
        Path("grid.toml").write_text(text)
        refused(hedgerow, "sweep grid.toml")


def test_python_callers_get_the_same_refusals():
    nested = []
    for _ in range(5000):
        nested = [nested]
    for settings in ({"f": 10**5000}, {"learning_rate": 10**5000}, {"dataset": nested}, {"model": "a\0b"}):
        with pytest.raises(InputError, match="is not valid"):
            Config.of(settings)


@pytest.mark.parametrize(
    "option",
    [
        "--strategy geomed:iterations=1000000000,tolerance=1e-300",
        "--strategy autogm:alternations=1000000000",
        "--strategy dnc:iterations=1000000000,f=0",
        "--strategy dnc:c=1e308",
        "--dataset on-device:hidden=1000000000",
        "--set client_cpus=1000000000000",
        "--strategy krum:f=" + "1," * 100_000,
    ],
    ids=lambda option: option[:40],
)
def test_work_without_end_is_refused(hedgerow, option):
    assert re.search("less than or equal to|limit", refused(hedgerow, f"run {option}"))


def test_control_characters_never_reach_the_terminal(hedgerow):
    Path("raises.py").write_text(f"raise ValueError({NASTY + chr(10) + 'second line'!r})")
    nasty = shlex.quote(NASTY + "\nc")
    for line in [
        f"run {nasty}.toml",
        f"run --plugin {nasty}.py",
        "run --plugin raises.py",
        f"run --set {nasty}=1",
        f"run --set model={nasty}",
        f"run --strategy krum:f={nasty}",
        f"run --dataset {nasty}.csv",
        f"run --{nasty}",
        f"list {nasty}",
        f"report {nasty}",
    ]:
        assert not CONTROL.search(refused(hedgerow, line)), line
    output = hedgerow(f"run --rounds 1 --out {shlex.quote(NASTY)}")
    assert Path(NASTY, "summary.json").exists() and r"a\x1b[2J" in output and not CONTROL.search(output)


def test_a_traceback_a_warning_and_a_log_line_are_printable_too(commands):
    Path("faulty.py").write_text(
        "import logging, warnings, hedgerow.cli\n"
        f"def fail():\n    warnings.warn({NASTY!r})\n    logging.getLogger('hedgerow.x').warning({NASTY!r})\n"
        f"    raise KeyError from ValueError({NASTY!r})\n"
        "hedgerow.cli.app.command()(fail)\nhedgerow.cli.main()"
    )
    ended = subprocess.run([sys.executable, "faulty.py", "fail"], capture_output=True, check=False)
    output = ended.stderr.decode()
    assert ended.returncode == 1 and output.count(r"a\x1b[2J") >= 3 and not CONTROL.search(output)


def test_users_names_reach_a_report_as_text(hedgerow):
    random = np.random.default_rng(0)
    np.savez("data.npz", x=random.random((40, 2)), y=np.arange(40) % 2, site=np.repeat([NASTY, "\x1b=1+1"], 20))
    output = hedgerow("run --dataset data.npz:client=site --attack none --rounds 1 --out run") + hedgerow("report run")
    tables = "".join(path.read_bytes().decode() for path in Path("run/report").glob("*.csv"))
    assert r"a\x1b[2J" in tables and not CONTROL.search(tables + output)


def test_ordinary_text_is_left_alone():
    text = "Zoë 王 می\u200cشود 👩\u200d🔬 C:\\data"
    assert printable(text) == text and Table([text], []).as_csv() == text + "\n"


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups and these limits are Linux's")
class TestMemory:
    @pytest.fixture
    def cgroups(self, tmp_path, monkeypatch):
        def lay_out(membership, root, kind, files):
            monkeypatch.setattr(memory, "PROC", tmp_path)
            Path("cgroup").write_text(membership)
            Path("mountinfo").write_text(
                f"1 0 8:1 / / rw - ext4 sda rw\n30 1 0:26 {root} {tmp_path}/fs rw shared:4 - {kind}"
            )
            for name, text in files.items():
                Path("fs", name).parent.mkdir(parents=True, exist_ok=True)
                Path("fs", name).write_text(f"{text}\n")

        return lay_out

    def test_a_limit_higher_up_in_cgroup_v2(self, cgroups):
        files = {"job/step/memory.max": "max", "job/step/memory.current": 5, "job/step/memory.stat": "anon 5"}
        files |= {"job/memory.max": 9000, "job/memory.current": 4000, "job/memory.stat": "anon 1\ninactive_file 700"}
        cgroups("0::/job/step", "/", "cgroup2 cgroup2 rw", files)
        assert memory.free_host_memory() == 9000 - 4000 + 700

    def test_a_container_in_cgroup_v1(self, cgroups):
        files = {"memory.limit_in_bytes": 9000, "memory.usage_in_bytes": 8000, "memory.stat": "total_inactive_file 30"}
        cgroups("5:cpu:/other\n4:memory:/docker/abc\n0::/", "/docker/abc", "cgroup cgroup rw,memory", files)
        assert memory.free_host_memory() == 1030

    @pytest.mark.parametrize(("limit", "used"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
    def test_a_process_limit_leaves_what_can_really_be_allocated(self, limit, used):
        script = f"""
import psutil, resource
from hedgerow.common.memory import free_host_memory
resource.setrlimit(resource.{limit}, (psutil.Process().memory_info().{used} + 10**8, resource.RLIM_INFINITY))
free = free_host_memory()
bytes(int(0.9 * free))
try:
    bytes(int(1.1 * free))
except MemoryError:
    print(free)
"""
        assert int(subprocess.check_output([sys.executable, "-c", script])) == pytest.approx(10**8, rel=0.05)

    @pytest.mark.parametrize("option", ["--set model=too_big:model", "--dataset torch:factory=too_big:data"])
    def test_building_past_a_cgroups_limit_is_refused_before_the_kernel_would_kill(self, cgroups, hedgerow, option):
        # Each part fits, and none is written to, so that a failure here takes no real memory.
        Path("too_big.py").write_text(
            "import torch\n"
            "def data():\n    return [torch.empty(10**8, dtype=torch.uint8) for _ in range(200)]\n"
            "def model():\n    return torch.nn.ParameterList(part.view(torch.float32) for part in data())"
        )
        cgroups("0::/", "/", "cgroup2 cgroup2 rw", {"memory.max": 4 * 10**8, "memory.current": 0, "memory.stat": "a 0"})
        assert "does not fit in the 0.4 GB" in refused(hedgerow, f"run {option}")
        assert len(np.empty(2 * 10**9, np.uint8)) == 2 * 10**9

    def test_a_run_that_would_outgrow_its_cgroup_is_refused(self, cgroups, hedgerow):
        cgroups("0::/", "/", "cgroup2 cgroup2 rw", {"memory.max": 10**8, "memory.current": 0, "memory.stat": "a 0"})
        assert "has 0.1 GB free" in refused(hedgerow, "run --clients 1400 --strategy krum")
        assert "needs no processes" in refused(hedgerow, "run --engine grpc")

    @pytest.mark.slow
    @pytest.mark.parametrize(
        "settings",
        [{"attack": "min-max"}, {"algorithm": "scaffold"}, {"engine": "grpc", "clients": 3}, {"strategy": "momentum"}],
    )
    def test_the_estimate_covers_the_real_peak_without_tripling_it(self, settings):
        script = f"import sklearn.datasets, bench_peaks; print(*bench_peaks.measure({settings}))"
        output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "benchmarks")
        estimate, peak = map(float, output.split())
        assert peak <= estimate < 3 * peak

import re
import shutil
import sys
from pathlib import Path

import pytest
from commands import ROOT, model_gap, summary

EXAMPLES = ROOT / "examples"


def last_number(command):
    return float(command.ends_with(0).split()[-1])


@pytest.mark.slow
def test_a_new_rule_and_a_new_attack_in_runs_and_sweeps(commands):
    plugins = f"--plugin {EXAMPLES}/new_rule.py --plugin {EXAMPLES}/new_attack.py"
    Path("grid.toml").write_text(
        'attack = "opposite-signs:size=1"\nclients = 5\nbyzantine = 2\nrounds = 15\nstrategy = ["shortest", "mean"]'
    )
    commands.hedgerow(f"sweep grid.toml --out sweep {plugins}").ends_with(0)
    plain, robust = sorted(Path("sweep/cells").iterdir())
    assert summary(robust)["accuracy"] > 0.8 > 0.3 > summary(plain)["accuracy"]
    commands.hedgerow(f"run {robust}/config.toml --engine grpc --out remote").ends_with(0)
    assert model_gap(robust, "remote") < 1e-5


def test_an_installed_plugin_is_found_by_its_entry_point(commands, monkeypatch):
    shutil.copy(EXAMPLES / "new_rule.py", "their_rules.py")
    Path("theirs-1.dist-info").mkdir()
    Path("theirs-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1\n")
    Path("theirs-1.dist-info/entry_points.txt").write_text("[hedgerow.plugins]\nrules = their_rules\n")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    assert "kept 0.0 of 5 attackers" in commands.hedgerow("run --strategy shortest --rounds 2").ends_with(0)


@pytest.mark.slow
def test_a_table_of_your_own(commands):
    shutil.copytree(EXAMPLES / "own_table", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("run"))
    commands.start(sys.executable, "make_table.py").ends_with(0)
    commands.hedgerow("run settings.toml --out run").ends_with(0)
    assert last_number(commands.start(sys.executable, "predict.py")) > 0.9


@pytest.mark.slow
def test_lora_on_a_pretrained_transformer_learns_over_grpc(commands):
    pytest.importorskip("peft")
    shutil.copytree(EXAMPLES / "lora", ".", dirs_exist_ok=True)
    commands.hedgerow("run settings.toml --rounds 4 --out run").ends_with(0, seconds=900)
    assert summary("run")["accuracy"] > 0.55 and summary("run")["attackers_kept"] == 0
    assert Path("run/checkpoint.safetensors").stat().st_size < 200_000


def test_the_manuals_plugins_run_together(commands):
    page = (ROOT / "docs/extending.md").read_text()
    blocks = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if ".register(" in block]
    Path("manual.py").write_text("\n".join(blocks))
    options = "--strategy short-steps:limit=1e3 --algorithm sign-sgd --set learning_rate=0.003 --set observers=alarm"
    command = commands.hedgerow(f"run --plugin manual.py {options} --attack noise:mean=1e39 --rounds 60 --out run")
    assert "round 60 dropped" in command.ends_with(0) and summary("run")["accuracy"] > 0.8
    commands.hedgerow("run --plugin manual.py --dataset rings --set stages=prune --out rings").ends_with(0)
    assert summary("rings")["accuracy"] > 0.9
    options = "--attack near-backdoor --strategy mean --rounds 40"
    commands.hedgerow(f"run --plugin manual.py {options} --out backdoor").ends_with(0)
    assert summary("backdoor")["backdoor_success"] > 0.5 and len(blocks) == 6

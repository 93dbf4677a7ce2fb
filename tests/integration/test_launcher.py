"""`partitioner.install`, and `partitioner run` on scripts that know nothing of us."""

import copy
import json
import os
import signal
import subprocess
import sys

import pytest
import torch
import transformers as hf
from torch import nn
from typer.testing import CliRunner

import partitioner
from partitioner.cli import app
from partitioner.launcher.rehearsal import ScriptRehearsal, StopScript
from partitioner.options import parse_options
from partitioner.trace.tensors.tensor import Managed
from support import AMPLE, TESTS, assert_same, mlp, on_cpu, plain_step, steps_of
from support.real_models import gpt2, logged, trainer

SCRIPT = """
import sys, torch
from torch import nn
from helper import WIDTH

torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8))).to(sys.argv[-1])
optimizer = torch.optim.AdamW(model.parameters())
print(__name__, sys.argv[1:])
for i in range(3):
    with torch.autocast(sys.argv[-1], torch.bfloat16, enabled=sys.argv[-1] == "cuda"):
        loss = model(torch.randn(32, WIDTH, device=sys.argv[-1])).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"{loss.item():.6f}")
    if i: torch.save(model.state_dict(), "saved.pt")
"""


def python(folder, *args, **options):
    environment = os.environ | {"PYTHONPATH": str(TESTS.parent)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return (options.pop("how", subprocess.run))([sys.executable, *args], cwd=folder, env=environment, **pipes)


def launch(folder, *args, **options):
    return python(folder, "-m", "partitioner", "run", *args, **options)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "train.py").write_text(SCRIPT)
    (tmp_path / "code" / "helper.py").write_text("WIDTH = 128")
    return tmp_path


def test_a_script_trains_as_it_does_alone_with_its_own_flags_and_status(folder):
    (folder / "code" / "train.py").write_text(f"{SCRIPT}sys.exit(7)")
    own = ["code/train.py", "--budget", "-m", "--help", "--", "cpu"]
    done = launch(folder, "--budget", "600KiB", "--device", "virtual", "--stats", "s.json", "--out", "p.json", *own)
    assert (done.returncode, done.stdout) == (7, python(folder, *own).stdout), done.stderr
    assert done.stderr.startswith("partitioner: peak ") and done.stderr.count("\n") == 1
    assert 0 < json.loads((folder / "s.json").read_text())["peak_bytes"] <= 600 << 10
    assert "update" in str(partitioner.Plan.load(folder / "p.json"))


def test_the_traceback_is_the_scripts_own(folder):
    (folder / "broken.py").write_text("import torch\ntorch.nn.Sequential(torch.nn.Linear(2, 2))(torch.ones(2)).nothing")
    done = launch(folder, "--device", "virtual", "-m", "broken")
    assert done.returncode == 1 and done.stderr.count("Traceback") == 1
    assert [line.split('"')[1] for line in done.stderr.splitlines() if "File" in line] == [str(folder / "broken.py")]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_as_it_would_end_the_script(folder, number):
    start = "import signal, time\nsignal.signal(2, signal.default_int_handler)\nprint(flush=True)\n"
    (folder / "idle.py").write_text(f"{start}time.sleep(100)")
    process = launch(folder, "idle.py", how=subprocess.Popen)
    process.stdout.readline()
    process.send_signal(number)
    errors = process.communicate()[1]
    assert process.returncode == -number
    assert ("nothing ran under the budget" in errors) == (number == signal.SIGINT)


@pytest.mark.slow
def test_a_dry_run_plans_for_a_card_that_is_not_here_and_saves_nothing(folder):
    done = launch(folder, "--dry-run", "--hardware", "rtx4090", "--out", "p.json", "code/train.py", "cuda")
    assert done.returncode == 0, done.stderr
    plan = partitioner.Plan.load(folder / "p.json")
    assert "rtx4090" in done.stdout and "bfloat16" in plan.source and plan.source.count("adam") >= 1
    assert not (folder / "saved.pt").exists()
    done = launch(folder, "--dry-run", "--hardware", "rtx4090", "--budget", "1KiB", "code/train.py", "cuda")
    assert done.returncode == 1 and "no plan fits" in done.stderr


@pytest.mark.parametrize(
    "save",
    [
        "open(old, 'wb')",
        "os.replace(os.path.join(folder, 'other'), old)",
        "shutil.rmtree(folder)",
        "torch.save(model.state_dict(), old)",
        "torch.save(model.state_dict(), open(new, 'wb'))",
        "pickle.dump(model.state_dict(), open(new, 'wb'))",
        "save_file(model.state_dict(), old)",
    ],
)
def test_a_dry_run_stops_before_it_changes_a_file(tmp_path, save):
    for name in ("old", "other"):
        (tmp_path / name).write_text(name)
        os.utime(tmp_path / name, (1, 1))
    model, rehearsal = mlp(1), ScriptRehearsal(parse_options(device="virtual"))
    scope = {"folder": tmp_path, "old": tmp_path / "old", "new": tmp_path / "new", "model": model}
    exec("import os, pickle, shutil, torch\nfrom safetensors.torch import save_file", scope)
    rehearsal.start()
    try:
        with pytest.raises(StopScript):
            plain_step(model, torch.optim.AdamW(model.parameters()))(torch.ones(8, 64), torch.ones(8).long())
            exec(save, scope)
    finally:
        rehearsal.finish()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "old", "other": "other"}
    assert "first step" in rehearsal.remark and any(step.op.facts.update for step in steps_of(rehearsal.outcome))


@pytest.mark.gpu
def test_copies_of_a_state_dict_go_on_with_the_gpus_tensors(cuda):
    def run():
        torch.manual_seed(0)
        model = mlp(1).cuda()
        step, anchor = plain_step(model, torch.optim.SGD(model.parameters(), 0.1)), copy.deepcopy(model.state_dict())
        cloned, scaled = (
            {name: make(v) for name, v in model.state_dict().items()} for make in (torch.clone, torch.neg)
        )
        for _ in range(2):
            sum((param - anchor[name]).square().sum() for name, param in model.named_parameters()).backward()
            step(*cuda.batch())
            for name, param in model.named_parameters():
                cloned[name].mul_(0.9).add_(param.data, alpha=0.1)
                scaled[name] = 0.9 * scaled[name] + 0.1 * (param.detach() + model.state_dict()[name])
        model.load_state_dict(cloned)
        return on_cpu((model.state_dict(), scaled, anchor))

    with partitioner.install(device="cuda"):
        got = run()
    assert_same(got, run(), exact=False)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--budget", "8G", "code/train.py"], "ambiguous"),
        (["--bugdet", "8GiB", "code/train.py"], "--budget"),
        (["--keep", "state4", "code/train.py"], "state8"),
        (["missing.py"], "no script at missing.py"),
        (["python", "code/train.py"], "Leave out the interpreter"),
        (["code"], "no __main__.py"),
        (["-m", "code/train.py"], "leave out -m"),
        (["--out", "plan.png", "code/train.py"], ".html"),
        (["--stats", "code", "code/train.py"], "cannot write"),
        (["--stats", "code/train.py", "code/train.py"], "would be overwritten"),
    ],
)
def test_bad_input_is_refused_before_the_script_starts(folder, monkeypatch, args, message):
    monkeypatch.chdir(folder)
    result = CliRunner().invoke(app, ["run", *args])
    assert result.exit_code == 2 and message in result.output


def distil(device):
    """Two models, one of them frozen, one in a wrapper for several GPUs, and a loss that is a module too."""
    torch.manual_seed(0)
    student, teacher = nn.DataParallel(mlp(8, 256)).to(device), mlp(8, 256).to(device, torch.float64).eval()
    optimizer, criterion, losses = torch.optim.SGD(student.parameters(), 0.1, 0.9), nn.MSELoss(), []
    for _ in range(3):
        x = torch.randn(16, 256).to(device)
        with torch.no_grad():
            wanted = teacher(x.double()).float()
        (loss := criterion(student(x), wanted)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, student.state_dict()


def test_several_models_share_one_budget(target):
    if target.device.type == "other":
        pytest.skip("a script cannot name that device")
    budget = target.fixed_bytes() + (2 << 20)
    with partitioner.install(budget=budget, device=target.name) as installed:
        got = distil(target.device)
    target.check_peak(installed, budget)
    assert installed.stats.host_peak_bytes > 4 << 20 and any(one.op.facts.update for one in steps_of(installed.plan))
    assert_same(got, distil(target.device), exact=False)
    assert not isinstance((later := mlp())(torch.ones(64)), Managed) and not hasattr(later, "plan")


@pytest.mark.gpu
def test_a_model_that_is_moved_or_loaded_never_goes_to_the_card_whole(cuda, tmp_path):
    gpt2(False)[0].save_pretrained(tmp_path)
    cuda.fixed_bytes()  # which makes the libraries' workspaces
    before, load = torch.cuda.memory_allocated(), hf.AutoModelForCausalLM.from_pretrained
    torch.cuda.reset_peak_memory_stats()
    with partitioner.install(budget=AMPLE):
        models = [
            mlp().cuda(),
            mlp().to("cuda:0"),
            *(load(tmp_path, device_map=to) for to in ("auto", "cuda", {"": 0})),
        ]
        on_the_cpu = load(tmp_path)
        on_the_cpu(tokens := torch.ones(1, 4, dtype=torch.long))
    assert torch.cuda.max_memory_allocated() < before + 8192 and not hasattr(on_the_cpu, "plan")
    assert all(param.is_cuda for model in models for param in model.parameters())
    assert_same(models[-1](tokens.cuda()).logits, on_the_cpu(tokens).logits, exact=False)


def test_a_trainer_is_attached(tmp_path):
    def run():
        torch.manual_seed(0)
        (made := trainer(*gpt2(False), tmp_path, 2)).train()
        return made

    with partitioner.install(budget=900_000, device="virtual") as installed:
        ours = run()
    assert logged(ours) == pytest.approx(logged(run()), rel=1e-4)
    assert ours.stats is installed.stats and 0 < logged(ours, "partitioner/peak_bytes")[-1] <= 900_000


def test_installing_again_replaces_the_options_and_a_programs_own_budget_stands():
    own, model = partitioner.compile(mlp(), budget=500_000, device="virtual"), mlp()
    step, batch = plain_step(model, torch.optim.AdamW(model.parameters())), (torch.ones(8, 64), torch.ones(8).long())
    with partitioner.install(budget=100, device="virtual") as installed:
        assert "no torch.nn.Module" in str(installed)
        with pytest.raises(partitioner.BudgetError):
            step(*batch)
        assert partitioner.install(budget=200_000, device="virtual") is installed
        step(*batch)
        own(batch[0])
    assert (installed.plan.setting.budget, own.plan.setting.budget) == (200_000, 500_000)


def test_a_compiled_function_and_a_loaders_workers():
    class Features(torch.utils.data.Dataset):
        extractor = nn.Linear(4, 64)

        def __len__(self):
            return 4

        def __getitem__(self, i):
            return self.extractor(torch.ones(4)).detach(), hasattr(self.extractor, "plan")

    model = mlp()
    with partitioner.install(device="virtual") as installed:
        step = torch.compile(lambda x: model(x).sum(), backend="eager", fullgraph=True)
        for x, taken in torch.utils.data.DataLoader(Features(), 2, num_workers=1, multiprocessing_context="fork"):
            step(x).backward()
            assert not taken.any()
    assert installed.plan is not None and model.stats is installed.stats

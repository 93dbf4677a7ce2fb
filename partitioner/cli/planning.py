"""`partitioner plan`."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import typer

from partitioner.cli import common, jobs, renting
from partitioner.cli.advice import Fit
from partitioner.cli.longest import SHORTEST, Excess, longest
from partitioner.passes.cost.hardware import USUAL_LINKS, Hardware, without_disk
from partitioner.plan import WRITE_ALL_STAGES, Plan, writer_for
from partitioner.tuning import ranking
from partitioner.tuning.trials import Trials
from partitioner.workloads import training
from partitioner.workloads.configs import MAX_SIZE
from partitioner.workloads.inputs import TooLarge


def plan(
    model: common.Model,
    hardware: common.Cards = None,
    host: common.HostKind = None,
    batch: Annotated[int, typer.Option(min=1, max=MAX_SIZE, help="Samples in a micro-batch.")] = 1,
    seq: common.Seq = None,
    find_longest: Annotated[
        bool, typer.Option("--longest", help="Find the longest --seq that fits the budgets, with no disk.")
    ] = False,
    images: common.Images = None,
    accumulate: Annotated[
        int,
        typer.Option("--accumulate", "--accumulation", min=1, max=MAX_SIZE, help="Micro-batches in a step, per GPU."),
    ] = 1,
    budget: common.Budget = None,
    host_budget: common.HostBudget = None,
    disk: Annotated[bool, typer.Option(help="Whether a plan may use the disk.")] = True,
    clip: common.Clip = None,
    dtype: common.Dtype = None,
    autocast: common.Autocast = None,
    tf32: common.Tf32 = False,
    optimizer: common.Optimizer = None,
    lora_rank: common.LoraRank = None,
    lora_targets: common.LoraTargets = None,
    allow: common.Allow = None,
    fuse: common.Fuse = False,
    tokens: renting.Tokens = None,
    prices: renting.Prices = None,
    as_json: common.Json = False,
    out: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Save it as .html, .json, .dot, .svg or .trace.json.")
    ] = None,
    gpus: jobs.Gpus = None,
    gpus_per_node: jobs.PerNode = USUAL_LINKS.per_node,
    gpu_link: jobs.Within = jobs.WITHIN,
    node_link: jobs.Between = jobs.BETWEEN,
    layout: jobs.Layouts = None,
) -> None:
    """Say whether a model fits, how fast it trains and why, without its weights or its GPU."""
    with common.working() as report:
        for path in out or ():
            writer_for(path)
        names = common.card_names(hardware or (), renting.MAX_CARDS)
        if out and len(names) > 1:
            raise ValueError("--out saves one plan. Give --hardware the one card that it is for.")
        if find_longest and (seq or gpus not in (None, 1) or layout):
            raise ValueError("--longest finds --seq for one GPU, so it goes with none of --seq, --gpus and --layout.")
        disk = disk and not find_longest
        cards, length = [common.profile_of(name, host) for name in names], renting.parse_tokens(tokens)
        hourly = renting.parse_prices(
            prices or (), [[c.name, n or ""] for c, n in zip(cards, names, strict=True)], length
        )
        recipe = training.Recipe(dtype, autocast, optimizer, clip, lora_rank, tf32 or None, images, lora_targets)
        options = common.compile_options(budget, host_budget, allow, fuse)
        whole_page = any(writer_for(path) in WRITE_ALL_STAGES for path in out or ())
        question = _Question(model, batch, seq, accumulate, recipe, options, disk, length, report, whole_page)
        answers = []
        for card, price in zip(cards, hourly, strict=True):
            job = jobs.parse(gpus, gpus_per_node, gpu_link, node_link, layout, card)
            ask = question.at_longest if find_longest else question.answer
            answers.append(ask(card, job, price, alone=len(cards) == 1))
        for path in out or ():
            if answers[0].plan is not None:
                report(f"Writing {path}")
                answers[0].plan.save(path)
    figures, first = [answer.figures for answer in answers], answers[0]
    if as_json:
        typer.echo(json.dumps(figures if len(figures) > 1 else first.figures, indent=2))
    elif len(answers) > 1:
        unit = next((answer.unit for answer in answers if answer.unit), "")
        typer.echo(f"{_headings(answers)}\n\n{renting.as_table(figures, unit)}")
    elif first.plan is not None:
        typer.echo(first.above + str(first.plan))
    if not any(answer.plan for answer in answers):
        cause = "\n  ".join([first.figures["cause"], *first.figures.get("remedies", ())])
        common.fail(cause if len(answers) == 1 else "it fits none of these cards.", common.DOES_NOT_FIT)


class _Answer(NamedTuple):
    """For one card."""

    figures: dict[str, Any]
    plan: Plan | None = None  # if it fits
    heading: str = ""
    unit: str = ""
    above: str = ""  # what is printed before the plan


def _headings(answers: list[_Answer]) -> str:
    """Older cards get another autocast."""
    cards: dict[str, list[str]] = {}
    for answer in (answer for answer in answers if answer.heading):
        cards.setdefault(answer.heading, []).append(answer.figures["hardware"])
    return "\n".join(f"On {', '.join(names)}: " * (len(cards) > 1) + heading for heading, names in cards.items())


@dataclass(frozen=True)
class _Question:
    """All that the flags ask, whatever the card."""

    model: str
    batch: int
    seq: int | None
    accumulate: int
    recipe: training.Recipe
    options: dict[str, Any]
    disk: bool
    length: float | None  # of a whole run, in tokens
    report: Callable[[str], None]
    whole_page: bool  # a file is to hold every stage of a pipeline

    def _options_for(self, card: Hardware) -> dict[str, Any]:
        if card.kind == "cpu":
            return common.within(card, self.options) | {"hardware": card, "device": "cpu"}
        return common.within(card, self.options) | {"hardware": card if self.disk else without_disk(card)}

    def _trials(self, card: Hardware) -> tuple[training.Workload, Trials]:
        workload = training.build(self.model, self.batch, self.seq, self.recipe, card)
        return workload, Trials(workload.step, workload.make_args, absent=card.kind == "gpu")

    def at_longest(self, card: Hardware, job: jobs.JobFlags, price: float | None, alone: bool) -> _Answer:
        """If no length fits, the answer is for the shortest."""

        def excess_at(seq: int) -> Excess | None:
            self.report(f"Trying {seq:,} tokens on {card.name}")
            try:
                workload, trials = replace(self, seq=seq)._trials(card)
                if workload.tokens != seq:
                    raise ValueError(f"--longest has nothing to find: the inputs of {self.model} do not follow --seq.")
                return Fit(trials, self.accumulate, self._options_for(card), False, self.report).excess(self.batch)
            except TooLarge as error:
                return Excess(error.limit, error.times)

        if training.lack(self.recipe, card):
            return self.answer(card, job, price, alone)
        seq, limit = longest(excess_at)
        found = replace(self, seq=seq or SHORTEST).answer(card, job, price, alone)
        if found.plan is None:
            return found
        return found._replace(
            figures=found.figures | {"longest": seq, "limited_by": limit},
            heading=found.heading.rpartition("; ")[0],
            above=f"The longest sequence that fits has {seq:,} tokens, modelled. The limit is {limit}.\n\n",
        )

    def answer(self, card: Hardware, job: jobs.JobFlags, price: float | None, alone: bool) -> _Answer:
        """Only a card that is asked about `alone` gets advice."""
        batch, accumulate, report = self.batch, self.accumulate, self.report
        if not alone and (lack := training.lack(self.recipe, card)):
            return _Answer({"fits": False, "hardware": card.name, "cause": lack})
        options = self._options_for(card)
        report(f"Building {self.model}")
        workload, trials = self._trials(card)
        if workload.model is None and accumulate * job.gpus > 1:
            trials.backwards = trials.count_backwards(batch, options)
            if not trials.backwards:
                raise ValueError(f"{self.model} never calls backward, so --accumulate has nothing to repeat.")
        samples, ranked = batch * accumulate * job.gpus, []
        if job.gpus > 1:
            stages = ranking.MAX_SHOWN_STAGES if self.whole_page else 2
            ranked = jobs.rank(job, trials, batch, accumulate * job.gpus, options, report, stages)
            accumulate = ranked[0].accumulation
        report(f"Planning for {card.name}")
        fit, tokens, unit = (
            Fit(trials, accumulate, options, self.disk, report),
            samples * workload.tokens,
            workload.unit,
        )
        shape = f"{accumulate} x " * (accumulate > 1) + f"{batch}" + f" x {workload.tokens} tokens" * (unit == "tokens")
        shape += ", for each replica" * bool(ranked)
        heading, found = f"{workload.description}; batch {shape}", fit.plan(batch, ranked[0].plan if ranked else None)
        if (cause := fit.cause(found)) or not isinstance(found, Plan):
            remedies = fit.remedies(found, batch, bool(self.recipe.lora_rank)) if alone else {}
            return _Answer({"fits": False, "hardware": card.name, "cause": cause} | remedies, None, heading, unit)
        rate = 1 / found.seconds if found.seconds else 0.0
        run = renting.of_run(self.length, tokens * rate, price, job.gpus)
        speed = f"{tokens * rate:,.{0 if unit == 'tokens' else 1}f} {unit}/s, modelled"
        rows = [("model", workload.description), ("batch", shape), ("speed", speed)]
        rows += [(name, f"{renting.amount(number)} for the whole run") for name, number in run.items()]
        for each in (found, *(found.other_stages if self.whole_page else ())):
            each.summary = msgspec.structs.replace(each.summary, rows=[*each.summary.rows, *rows])
        figures = {"fits": True} | msgspec.structs.asdict(found.summary)
        del figures["heading"], figures["rows"]
        figures |= {"tokens_per_second": tokens * rate, "samples_per_second": samples * rate} | run
        figures |= {name.split()[0]: other._asdict() for name, other in found.alternatives.items()}
        figures |= {"layouts": ranking.as_json(ranked, tokens)} if ranked else {}
        return _Answer(figures, found, heading, unit, f"{ranking.as_table(ranked, tokens, unit)}\n\n" * bool(ranked))

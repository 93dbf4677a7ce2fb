"""One device's part in a layout: where its weights were placed, and what its staged ops come to."""

from __future__ import annotations

import gc
import weakref
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import Any

from partitioner.driver.constants import BUCKET_BYTES, BUCKET_SHARE, MAX_TEMPLATES
from partitioner.driver.job import agreement
from partitioner.driver.job.buffers import Buffers
from partitioner.driver.job.choosing import best_mesh, costs_in_this_job, stages_in_advance
from partitioner.driver.job.description import Description, describe
from partitioner.driver.job.retaping import WHOLE, Marks, Retaped, Template, Whole
from partitioner.driver.job.wavefront import left_for_later
from partitioner.driver.plans.account import Account
from partitioner.layouts import Automatic
from partitioner.options import Budget
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import Graph, Phase, Value
from partitioner.passes.ir.op_info import TRAINING
from partitioner.passes.parallel.deadlock import prove
from partitioner.passes.parallel.decide import Wishes, decide
from partitioner.passes.parallel.estimate import Surveys
from partitioner.passes.parallel.localize import localize, piece_of
from partitioner.passes.parallel.states import Spread, WeightPlacement
from partitioner.passes.solver.lossy import STATE8
from partitioner.report.parts import Setting
from partitioner.runtime.distributed.network import Network
from partitioner.runtime.machine import staging
from partitioner.runtime.spec.coding import FULL_STATE
from partitioner.runtime.spec.errors import PeerError, UnsupportedError
from partitioner.runtime.spec.mesh import Mesh
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.exchange import Exchange
from partitioner.trace.recorder import Recorder
from partitioner.trace.tape import Staged
from partitioner.trace.tensors.storage import Cell, Version
from partitioner.trace.tensors.tensor import Managed

Decision = tuple[list[WeightPlacement], int]  # for each new weight, and then the size of a bucket of gradients


class Job:
    """This process's part in a layout. It places each weight once, and rewrites each sync's ops to match."""

    def __init__(self, recorder: Recorder, mesh: Mesh) -> None:
        self.recorder, self.device, self.mesh = recorder, recorder.device, mesh
        self.placements: weakref.WeakKeyDictionary[Cell, WeightPlacement] = weakref.WeakKeyDictionary()
        self.broken = False  # an error has left this process out of step
        self.midway = False  # the last sync has left some of a backward pass staged
        self.compared: weakref.WeakSet[Version] = weakref.WeakSet()  # inputs that the processes have found alike
        self._by_size: weakref.WeakKeyDictionary[Cell, int] = weakref.WeakKeyDictionary()  # stages, given in advance
        self._modules: dict[str, int] = {}  # the stages of the weights in each
        self._bucket_bytes = BUCKET_BYTES
        self._templates: OrderedDict[Hashable, Template] = OrderedDict()
        self._proved: deque[int] = deque(maxlen=MAX_TEMPLATES)
        self.buffers = Buffers(recorder)
        self._description = Description()

    @property
    def network(self) -> Network:
        return self.device.network_for(self.mesh)

    @property
    def shares_a_model(self) -> bool:
        """Or may come to. Then the same tensors must be alive in each process, so none collects garbage by itself."""
        return self.mesh.tensor * self.mesh.pipeline > 1 or not self.placements

    def _among_experts(self, item: object) -> list[Any]:
        """In a dry run, the other processes are taken to have this one's numbers of tokens."""

        def ask(item: object) -> list[object]:
            return self.network.everyone("experts", item, "an MoE layer")

        return self.recorder.conduct.ask_others(ask, item, self.mesh.expert)

    def exchange(self) -> Exchange | None:
        channel = self.mesh.channel("expert")
        return Exchange(self.recorder.keeper, channel, self._among_experts) if channel.size > 1 else None

    def _routed_rows(self, whole: Whole) -> dict[int, int]:
        """Of each grouped op, in all of the expert group."""
        own = whole.grouped_rows() if self.mesh.expert > 1 else {}
        told = self._among_experts(list(own.values())) if own else []
        if len(counts := sorted(set(map(len, told)))) > 1:
            raise PeerError(f"the processes have reached different numbers of experts' products: {counts}.")
        return dict(zip(own, map(sum, zip(*told, strict=True)), strict=True))

    def forget(self, cells: Iterable[Cell]) -> None:
        for cell in cells:
            self.placements.pop(cell, None)

    def check_unused(self) -> None:
        if self.placements:
            self.recorder.forget_modules()
            gc.collect()
        if self.placements:
            raise UnsupportedError(
                f"{self.device.name} has a model that is laid out as ({self.mesh}). Give every step of this process "
                "that layout, or call partitioner.release on the model in each process first."
            )

    def described(self, setting: Setting) -> Setting:
        rows, notes, coded, divisions = self._description
        lasting = {STATE8: coded} if coded else setting.lasting
        setting = setting._replace(mesh=self.mesh, divisions=divisions)
        return setting._replace(layout=rows, notes=setting.notes + notes, lasting=lasting)

    def can_wait(self, needed: Sequence[Version]) -> Set[Staged]:
        """What a pipeline leaves of its backward passes, at a sync that needs only these."""
        stages = self.mesh.pipeline
        return left_for_later(self.recorder.tape, needed, self._modules, stages) if stages > 1 else frozenset()

    def retape(self, account: Account, needed: Sequence[Version], left: Set[Staged]) -> Retaped:
        whole = Whole(self.recorder.tape, needed, left)
        weights = {name: cell for name, v in whole.inputs.items() if v.value.weight and (cell := v.cell())}
        if account.planner.options.spreads and not all(cell in self.placements for cell in weights.values()):
            self._place(account, whole, weights)
        placements = {name: self.placements[cell] for name, cell in weights.items() if cell in self.placements}
        given = {name: version.spread for name, version in whole.inputs.items() if version.spread}
        stand_ins = {}
        for name, placement in placements.items():
            version = whole.inputs[name]
            if version.spread is None and (cut := self._cut(weights[name], version, placement)):
                given[name], stand_ins[name] = cut[0], cut[1] or Version(weights[name], version.value)
        if stand_ins:
            self._after_cutting()
        rows = self._routed_rows(whole)
        key = whole.key(), tuple(given.items()), tuple(placements.items()), self._bucket_bytes, tuple(rows.values())
        template = self._templates.pop(key, None)
        if template is None:
            graph = whole.graph()
            if account.planner.options.replicated is None:
                self._refuse_batch_statistics(graph)
            local = localize(graph, self.mesh, given, placements, self._modules, self._bucket_bytes, rows)
            template = Template(whole, graph, local, self.mesh)
        self._templates[key] = template
        if len(self._templates) > MAX_TEMPLATES:
            self._templates.popitem(last=False)
        return Retaped(self.recorder, whole, template, stand_ins, self._marks(whole, template))

    def prove(self, template: Template) -> None:
        """Once for each graph. The processes of a model have just agreed on that, so they all ask at the same time."""
        if template.talks is not None and template.digests[0] not in self._proved:
            prove(dict(self.network.everyone("model", (self.mesh.rank, template.talks), "the start of a step")))
            self._proved.append(template.digests[0])

    def _marks(self, whole: Whole, template: Template) -> Marks:
        return agreement.marks_of(self.device, whole, template, self.compared)

    def _refuse_batch_statistics(self, graph: Graph) -> None:
        for op in graph.ops if self.mesh.data * self.mesh.shard > 1 else ():
            if op.facts.batch_norm and op.args[TRAINING] and (op.writes or op.refs[0].layout.shape[0] > 1):
                raise UnsupportedError(
                    f"{op.describe()} takes statistics over one process's part of the batch, so training would differ "
                    "from one process's. Use GroupNorm, or freeze the layer with .eval()."
                )

    def _cut(self, cell: Cell, version: Version, placement: WeightPlacement) -> tuple[Spread, Version | None] | None:
        """Keep only this process's piece of a weight that is whole."""
        spread, view, stretch = piece_of(version.value, placement, self.mesh)
        if spread == WHOLE:
            return None
        value = version.value
        piece = view and Version(
            cell, Value(len(stretch) * value.dtype.itemsize, value.dtype, value.label, weight=True)
        )
        return (spread, piece) if self._keep_piece(cell, version, spread, piece, view, stretch) else None

    def _keep_piece(
        self,
        cell: Cell,
        version: Version,
        spread: Spread,
        piece: Version | None,
        view: TensorLayout | None,
        stretch: range,
    ) -> bool:
        """False if the weight has no values yet."""
        if not version.present:
            return False
        own = view and staging.download(self.device, version, view, may_map=True).reshape(-1)
        version.device = version.host = version.disk = None
        version.spread, version.piece, version.unit = spread, piece, -1
        self.recorder.mirrors.seal(cell)
        if piece is not None and own is not None:
            staging.stage(self.device, piece, own[stretch.start : stretch.stop].contiguous())
        return True

    def _after_cutting(self) -> None:
        self.device.pool.trim()  # nothing as large as a whole weight may be asked for again

    def _place(self, account: Account, whole: Whole, weights: Mapping[int, Cell]) -> None:
        used = {
            name
            for op, names in zip(whole.ops, whole.names, strict=True)
            if op.phase is Phase.FORWARD
            for name in names
        }
        new = {n: cell for n, cell in weights.items() if n in used and cell not in self.placements and not cell.loan}
        if (replicated := account.planner.options.replicated) is not None:
            wrapped = {param._cell for param in replicated.parameters() if isinstance(param, Managed)}
            new = {name: cell for name, cell in new.items() if cell in wrapped}
        if not new:
            return
        if isinstance(layout := account.planner.options.layout, Automatic) and not self.placements:
            self._choose(account, whole, layout.by_inputs and replicated is None)
        placements, self._bucket_bytes = self._agree(account, whole, weights, new)
        for (name, cell), placement in zip(new.items(), placements, strict=True):
            self.placements[cell] = placement
            module, mask = whole.inputs[name].value.label, placement.stages.mask if placement.stages else -1
            while module := module.rpartition(".")[0]:
                self._modules[module] = self._modules.get(module, 0) | mask & (1 << self.mesh.pipeline) - 1
        self._description = describe(self.mesh, self.placements, self.recorder.parameters.values())

    def _room(self, account: Account) -> int:
        return account.budget - self.device.outside_bytes() - account.reserve_bytes(self.device)

    def _best_mesh(self, account: Account, whole: Whole, replicas: int) -> Mesh:
        graph = whole.graph()
        count = len({op.stage for op in graph.ops if op.phase is Phase.BACKWARD}) or 1
        surveys = Surveys(graph, costs_in_this_job(account.planner.hardware), self._room(account), count)
        return best_mesh(surveys, self.mesh.world, replicas * count, replicas)

    def _choose(self, account: Account, whole: Whole, by_inputs: bool) -> None:
        """Nothing is divided yet, and the step was recorded as a replica's, which suits any layout."""
        what, rank = "choosing the layout", self.mesh.rank
        as_one = by_inputs and self.network.agree("all", agreement.feed_of(self.device, whole), what)
        own = None if rank else self._best_mesh(account, whole, 1 if as_one else self.mesh.world)
        self.mesh = self.network.everyone("all", own, what)[0]._replace(rank=rank)
        if self.mesh.data * self.mesh.shard == 1:
            self.recorder.replicas = None
        free = self.device.available_bytes()
        if self.network.device.type == "cuda" and account.planner.options.budget == Budget():
            account.budget -= max(0, free - self.device.available_bytes())  # what the new communicators have taken
            account.impose(self.device)

    def _agree(self, account: Account, whole: Whole, weights: Mapping[int, Cell], new: Mapping[int, Cell]) -> Decision:
        """Rank 0 decides, since another's budget or data may differ. The others also take its values."""
        own = None if self.mesh.rank else self._decide(account, whole, weights, new)
        decided = agreement.start_alike(self.device, self.network, [whole.inputs[name] for name in new], own)
        assert decided is not None
        self.recorder.mirrors.read_again(cell for name, cell in new.items() if cell.version is whole.inputs[name])
        return decided

    def _decide(self, account: Account, whole: Whole, weights: Mapping[int, Cell], new: Mapping[int, Cell]) -> Decision:
        options = account.planner.options
        params = {p._cell: p for p in self.recorder.parameters.values() if isinstance(p, Managed) and p.requires_grad}
        trained = {name for name, cell in new.items() if cell in params}
        labels = {n: new[n].version.value.label for n in trained if not getattr(params[new[n]], FULL_STATE, False)}
        may_code = {name for name, label in labels.items() if options.allows(STATE8, label, parameter=True)}
        must_code = {name for name, label in labels.items() if options.keeps(STATE8, label)}
        if self.mesh.pipeline > 1:
            reached = {*weights.values(), *self.placements}
            self._by_size.update(stages_in_advance(self.recorder.origins, reached, self.mesh.pipeline))
        stages = {name: self._by_size[cell] for name, cell in new.items() if cell in self._by_size}
        known = {name: self.placements[cell] for name, cell in weights.items() if cell in self.placements}
        exchange = self.recorder.exchange
        owners, layers = (
            {name: table[cell] for name, cell in new.items() if cell in table}
            for table in ((exchange.owners, exchange.layers) if exchange else ({}, {}))
        )
        wishes = Wishes(trained, may_code, must_code, self._room(account), owners, layers, stages)
        placements = decide(whole.graph(), self.mesh, new, known, wishes, Costs(account.planner.hardware))
        return [placements[name] for name in new], min(BUCKET_BYTES, account.budget // BUCKET_SHARE)

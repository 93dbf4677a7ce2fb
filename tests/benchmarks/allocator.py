"""What nvidia-smi would show for a plan: its allocations, replayed through the rules of PyTorch's caching allocator.

The sizes are those of c10/core/AllocatorConfig.h.
"""

from collections import defaultdict
from dataclasses import dataclass

from partitioner.passes.ir.program import Step
from partitioner.passes.schedule.instructions import Action, Move

MIB = 2**20
STEPS = 3


@dataclass(eq=False)
class Block:
    size: int
    small: bool
    before: "Block | None" = None
    after: "Block | None" = None


class Allocator:
    def __init__(self):
        self.idle, self.reserved = [], 0

    def allocate(self, size):
        small = size <= MIB
        block = min((b for b in self.idle if b.small == small and b.size >= size), key=lambda b: b.size, default=None)
        if block:
            self.idle.remove(block)
        else:
            block = Block(2 * MIB if small else 20 * MIB if size < 10 * MIB else -(-size // (2 * MIB)) * 2 * MIB, small)
            self.reserved += block.size
        if block.size - size > (0 if small else MIB):
            rest = Block(block.size - size, small, block, block.after)
            if rest.after:
                rest.after.before = rest
            block.size, block.after = size, rest
            self.idle.append(rest)
        return block

    def free(self, block):
        self.idle.append(block)
        for first in (block, block.before):
            if first in self.idle and first.after in self.idle:
                self.idle.remove(second := first.after)
                first.size, first.after = first.size + second.size, second.after
                if first.after:
                    first.after.before = first


def reserved_bytes(plan):
    """For a plan that keeps everything on the device, and whose every schedule starts with the same tensors there."""
    allocator = Allocator()
    given = max((part.compiled.schedule for part in plan.parts), key=lambda schedule: len(schedule.places))
    for name in given.places:
        allocator.allocate(given.program.values[name].size or 512)
    for part in STEPS * [each for each in plan.parts for _ in range(each.repeats)]:
        values, held = part.compiled.schedule.program.values, defaultdict(lambda: None)
        for item in part.compiled.schedule.instructions:
            if isinstance(item, Step):
                held.update({new: held.pop(old, None) for old, new in item.op.writes})
                held.update({name: allocator.allocate(values[name].size or 512) for name in item.op.fresh})
            elif isinstance(item, Move) and item.action is Action.FREE and held[item.value]:
                allocator.free(held.pop(item.value))
        for block in filter(None, held.values()):
            allocator.free(block)
    return allocator.reserved

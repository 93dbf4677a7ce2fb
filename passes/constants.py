"""The passes' tuning constants. They decide how fast a step is and what memory it takes.

A comment names the source of a value that is derived or published. Any other was set by judgement or by trials
on CPUs, and none has been fitted to a GPU. Each group names the benchmarks, in `tests/benchmarks/`, that
show its effect.
"""

# ----------------------------------------------------------------------------------------------------------------------
# The cost model. `published.py` and `predictions.py` compare it with real runs.
# ----------------------------------------------------------------------------------------------------------------------

# Of a card's peak FLOPs. Published: good matmuls reach 80-87% of it, and a model's are not all good.
MATMUL_EFFICIENCY = 0.75

# Of its peak bandwidth. Published: a plain copy reaches about 90%, and reductions and strided kernels less.
MEMORY_EFFICIENCY = 0.8

# Of a matmul's rate. Published: FlashAttention-2 reports 50-73% of an A100's peak, where matmuls reach 80-90%.
ATTENTION_EFFICIENCY = 0.75

# Where the device is the CPU, its cores also drive the disk: kernels lose this share of a transfer's time.
DISK_INTERFERENCE = 0.3

# The time for an event or an allocation, against the time to issue an op.
BOOKKEEPING_SHARE = 0.25

# The share of what forward saves that a quick estimate takes to be recomputable. The rest is each block's input.
RECOMPUTABLE = 0.9

# ----------------------------------------------------------------------------------------------------------------------
# The solver. `modelled.py` shows the speed of its plans, and `planning.py` the time that it takes.
# ----------------------------------------------------------------------------------------------------------------------

# The share of a step's modelled time that a lossy option must save, to be worth its error.
MIN_LOSSY_GAIN = 0.02

# Fewer lossy tensors are preferred if they are only this much slower.
LOSSY_TOLERANCE = 0.01

# Minimum cuts in one block's sweep of the price of memory.
MAX_ACTIVATION_CUTS = 16

# The same for the placement.
MAX_PLACEMENT_CUTS = 24

# The same for the lower bound.
MAX_BOUND_CUTS = 12

# Of an elementwise op's time, when it is repeated inside its reader's kernel.
FUSED_SHARE = 1 / 8

# A value that this many blocks read, such as a mask, is simply kept.
SHARED_BLOCKS = 3

# Swapping or quantizing less than this gains nothing.
MIN_MOVED_BYTES = 2048

# A block's input is always saved, so a block must make this many times its bytes for a choice to matter.
MIN_BLOCK_GAIN = 3

# A longer stretch is divided at its narrow places, whatever its modules are.
MAX_BLOCK_OPS = 400

# A place is narrow if none among so many next ops is narrower.
NARROWEST_WITHIN_OPS = 12

# Partial choices that the dynamic programme keeps. It is exact up to this many.
MAX_FRONT = 256

# Scalars such as the clip scale cost nothing to keep or to move, and would join every parameter's part of the network
# to every other's.
NEGLIGIBLE_BYTES = 1024

# The shares of the CPU's time for its updates that are tried on the device instead.
STREAMED_SHARES = (1 / 8, 1 / 4, 3 / 8, 1 / 2)

# How far to look past the first placement that fits, as shares of the rest of the chain.
FURTHER_PLACEMENTS = (0, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)

# No later placement of a form makes up for a time of this many times the best so far.
HOPELESS = 1.3

# Of the time: a second form is tried for twice this, and walked while it gains this.
SECOND_FORM_GAIN = 0.0075

# The ladder of smaller rooms that are tried as well.
RUNGS_PER_DOUBLING, RUNGS_TRIED = 4, 5

# An op runs on the CPU only if it needs at most this fraction of the host's room.
HOST_OP_SHARE = 4

# ----------------------------------------------------------------------------------------------------------------------
# Starting early. Only a GPU can show the gain, so `gpu.py` is the benchmark for these.
# ----------------------------------------------------------------------------------------------------------------------

# In one micro-batch.
MAX_STARTS = 12

# For an op on the tape with its share of views, unless the profile has a measure. `recording.py` measures this.
RECORD_SECONDS = 60e-6

# Each start costs a schedule, and stops prefetching for a moment.
START_SECONDS = 2e-3

# The share of the step's time that one more start must save.
MIN_START_GAIN = 0.005

# ----------------------------------------------------------------------------------------------------------------------
# Rewrites and tiles. `gpt2_memory.py` shows what they save and cost.
# ----------------------------------------------------------------------------------------------------------------------

# Smaller logits stay whole.
MIN_LOGITS_BYTES = 1 << 20

# A rewrite of gradients that would save less is not made.
MIN_SAVED_BYTES = 1 << 20

# A product is put off until its sum only by this much, since its operands must wait with it.
MAX_PUT_OFF_OPS = 8

# A tile takes this fraction of the spare room, and leaves the rest to its neighbours' transfers.
TILE_SHARE = 4

# Over all of a tile's windows. Derived: at 25 GB/s this takes 5 us, so a smaller transfer is mostly latency.
MIN_TILE_BYTES = 128 << 10

# An operand that is less than this fraction of the largest stays whole.
WHOLE_OPERAND_SHARE = 8

# ----------------------------------------------------------------------------------------------------------------------
# Schedules. `overlap.py` shows how much of the transfers they hide, and `peers.py` the effect of fusing.
# ----------------------------------------------------------------------------------------------------------------------

# The linear-time planner leaves up to this fraction of the room free for transfers.
HEADROOM_SHARE = 8

# A value needed this soon is evicted only to keep the budget, not to make headroom.
NEAR_STEPS = 16

# On modelled transfer times, since an early transfer costs nothing but memory.
PREFETCH_MARGIN = 1.25

# This fraction of the host's room is for reading ahead of the CPU, and another for writing behind.
TRANSIT_SHARE = 4

# In one region.
MAX_FUSED_OPS = 48

# Other steps that may go ahead of a region, in the hope that it grows.
MAX_FUSE_WAIT = 8

# A region whose values are all smaller is not worth compiling.
MIN_FUSED_BYTES = 64 << 10

# A region's operands and results take at most this fraction of the room.
FUSED_ROOM_SHARE = 2

# ----------------------------------------------------------------------------------------------------------------------
# Layouts. `layouts.py` shows their time and memory.
# ----------------------------------------------------------------------------------------------------------------------

# A narrower cut may make the slowest stage this much slower.
STAGE_SLACK = 1.05

# At a time. Each of them pins its memory.
COLLECTIVES_IN_FLIGHT = 3

# A gradient of this fraction of a bucket is not worth copying into one.
ALONE_SHARE = 8

# A matmul with this many times fewer outputs than inputs, as LoRA's first, saves less than its sum costs.
MAX_NARROWING = 16

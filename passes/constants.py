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

# Of the rate of 16-bit matmuls. Published: this is so on every card that has TF32.
TF32_SHARE = 0.5

# Over its operands and results. Derived: a radix sort takes a float's bits eight at a time.
SORT_PASSES = 4

# What one thread's update reads and writes. `cpu_adam.py` measures this.
THREAD_BYTES_PER_SECOND = 16e9

# What one thread's matmul reaches, and the threads of a host that does not say.
THREAD_FLOPS, USUAL_THREADS = 60e9, 8

# Where the device is the CPU, its cores also drive the disk: kernels lose this share of a transfer's time.
DISK_INTERFERENCE = 0.3

# The time for an event or an allocation, against the time to issue an op.
BOOKKEEPING_SHARE = 0.25

# The same for a transfer and for a job of the CPU's. Measured on the stand-in driver, as `host_time.py` shows.
TRANSFER_ISSUES, JOB_ISSUES = 7, 20

# Of a weight that is fetched while the CPU updates it: the share that can only go when the update has ended.
LAST_TILE_SHARE = 1 / 8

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

# Forward is divided into the first block and so many more spans, and backward likewise.
BODY_SPANS = 5

# Rounds of new prices and cuts, and the share of the time that the last must still gain.
MAX_PRICINGS, PRICING_TOLERANCE = 64, 1e-3

# A family whose bytes cross the link in less than this share of the time is rounded without trying both ways.
ROUNDING_TOLERANCE = 2e-3

# A second of work on any queue costs this much, even if it is hidden. So a tie goes to the plan that moves less.
TIE_BREAK = 2e-3

# Of the plans that are within this share of the best time, the one with the least RAM and disk is taken.
NEAR_BEST = 0.01

# A plan that would save less than this share of the RAM and disk is not tried.
MIN_RAM_GAIN = 0.01

# The placements that are simulated first. Each leaves so many times the ops' working memory free, and lets the CPU be
# busy for such a share of the time. The later ones take the better one's side on whether the CPU works at all.
FIRST_DRAFTS = (1.0, 0.7), (1.0, 0.0)
LATER_DRAFTS = (0.4, 0.7), (1.0, 0.35), (1.5, 0.7), (1.0, 1.0), (0.0, 1.0), (3.0, 1.0)

# Blocks leave room for so many transfers, unless a trial without it is faster.
HEADROOM_TRANSFERS = 2.0

# The times in a row that a search may swap less. One that changes no choice takes no trial.
MAX_PACES = 8

# The ops that one search may simulate, and the policies that it may try however large they are.
TRIAL_OPS, LEAST_TRIALS = 25_000, 4

# The search ends at a plan that is within this share of its linear programme.
CLOSE_ENOUGH = 0.01

# If the best is this much slower than that, twice as many policies are tried, and the linear-time planner's too.
FAR_OFF = 0.1

# In the update, a value of up to this many times the usual size goes one way while others go the other.
LIKE_SIZE = 2

# This fraction of the host's room, and two of the largest value, are left for what passes through it.
HOST_SLACK_SHARE = 64

# The ladder of smaller rooms that are tried as well.
RUNGS_PER_DOUBLING, RUNGS_TRIED = 4, 5

# An op runs on the CPU only if it needs at most this fraction of the host's room.
HOST_OP_SHARE = 4

# ----------------------------------------------------------------------------------------------------------------------
# Starting early. Only a GPU can show the gain, so `gpu.py` is the benchmark for these.
# ----------------------------------------------------------------------------------------------------------------------

# In one micro-batch.
MAX_STARTS = 12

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

# With fewer rows than this for each expert, a router is taken to leave some experts without any.
FEW_ROWS = 32

# Of one grouped product, so many experts' matrices are on their way at once, if there is room.
EXPERT_DEPTH = 4

# An op is worth a stretch if its activations take this fraction of the room.
LARGE_OP_SHARE = 8

# A stretch ends before its weights and their gradients take this fraction of the room.
STRETCH_SHARE = 2

# Its windows take this fraction of what is left, and there are at least so many, so that their transfers overlap.
WINDOW_SHARE, MIN_WINDOWS = 3, 4

# Where a weight passes through the device for each window, a tile of it takes this fraction of the room. It is at most
# so many times the bytes of a window.
PASSING_TILE_SHARE, MAX_PASSING_RATIO = 16, 16

# A loop's trip has up to so many windows or tiles, if that keeps it to so many ops. It always has two windows.
MAX_UNROLLED, LOOP_OPS = 8, 256

# A plan in windows is made afresh for each length, where others are reused, so it must be faster by this share, and
# by about what making it takes for each of its graph's ops.
MIN_WINDOWS_GAIN, SCHEDULING_SECONDS = 0.1, 5e-4

# Where ops would be cut into more tiles than this, only plans in windows are tried, and at most so many.
MAX_TILES_SEARCHED, WINDOW_TRIALS = 1024, 3

# The same on `cpu`, where the search's own RAM counts against the budget. Measured: it takes 120 KiB for a tile.
MAX_TILES_SEARCHED_ON_CPU = 256

# From so many tiles on, even a first call runs in windows.
MIN_TILES_UNSOLVED = 128

# A step may have rows of so many kinds, such as an image's patches and a text's tokens.
MAX_ROW_KINDS = 3

# Attention's blocks are multiples of the kernels' own, and a mask's rows are aligned as `attention.cpp` aligns them.
BLOCK_ROWS, MASK_ALIGNMENT = 128, 8

# A sequence is cut into at most so many blocks, since each pair of them is an entry in a loop's tables.
MAX_BLOCKS = 256

# Its tiles are compared in bytes that cross the link. Derived for a link of 25 GB/s: a tile's 300 us of Python, the
# rate of gathering through the CPU, and a card's own 1 TB/s.
TILE_PRICE_BYTES, GATHER_PRICE, ON_DEVICE_SHARE = 8 << 20, 5, 40

# Derived: gathering reads and writes each byte, and so does CUDA's own copy of memory that is not pinned.
GATHER_PASSES = 4

# A mask that is more ops deep than this is computed whole up to there.
MAX_FORMULA_DEPTH = 12

# ----------------------------------------------------------------------------------------------------------------------
# Schedules. `overlap.py` shows how much of the transfers they hide, and `peers.py` the effect of fusing.
# ----------------------------------------------------------------------------------------------------------------------

# The linear-time planner leaves up to this fraction of the room free for transfers.
HEADROOM_SHARE = 8

# A value needed this soon is evicted only to keep the budget, not to make headroom.
NEAR_STEPS = 16

# On modelled transfer times, since an early transfer costs nothing but memory.
PREFETCH_MARGIN = 1.25

# How far transfers are widened in each round, in times the length of a usual one.
PREFETCH_REACHES = (2, 8, float("inf"))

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

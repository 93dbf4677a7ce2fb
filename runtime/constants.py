"""The runtime's tuning constants. They decide how fast a step is and what memory it takes.

A comment names the source of a value that is derived or published. Any other was set by judgement or by trials
on CPUs, and none has been fitted to a GPU. Each group names the benchmarks, in `tests/benchmarks/`, that
show its effect.
"""

# ----------------------------------------------------------------------------------------------------------------------
# The `cpu` back end. `gpt2_memory.py` and `peers.py` show the process's real peak beside its budget.
# ----------------------------------------------------------------------------------------------------------------------

# A smaller value comes from `malloc`, and not from the arena.
MIN_MAPPED_BYTES = 256 << 10

# Left out of every plan, for the tape and the plans themselves, and for kernels' code and scratch. It is at most this
# share of the budget.
RESERVE_BYTES, RESERVE_SHARE = 128 << 20, 1 / 2

# More of that, for what Inductor keeps.
COMPILER_BYTES = 104 << 20

# Freed memory that `malloc` may keep, and the most of the budget that this may be.
HEAP_SLACK_BYTES, HEAP_SLACK_SHARE = 16 << 20, 64

# What plans, tapes and shapes may take of RAM: this fraction of the budget for it, where that is more than the minimum.
CACHE_SHARE, MIN_CACHE_BYTES = 32, 32 << 20

# Of available RAM, for a default budget. The rest is for the user's code and the system.
USABLE_SHARE = 0.8

# ----------------------------------------------------------------------------------------------------------------------
# The `cuda` back end. `on_cuda.py full-card` shows how much of the card is used, and how much RAM is pinned.
# ----------------------------------------------------------------------------------------------------------------------

# Of what a budget leaves for plans, left for the holes between tensors.
FRAGMENT_SHARE = 1 / 32

# A schedule that takes less of the budget than this finds holes enough, so its temporaries need not be movable.
ROOMY_SHARE = 0.6

# The default budget leaves this much free, for libraries and kernels that are loaded later.
DEFAULT_RESERVE_BYTES = 512 << 20

# It leaves this share of the card instead, if that is more.
DEFAULT_RESERVE_SHARE = 0.05

# CUDA's context, as assumed for a card that is not here.
CONTEXT_BYTES = 512 << 20

# The workspace that PyTorch gives cuBLAS on such a card, and on one of compute capability 9 or more.
WORKSPACE_BYTES, LARGE_WORKSPACE_BYTES = 8320 << 10, 32 << 20

# Kept from schedules, for the scalars that the step's Python makes between them.
BETWEEN_BYTES = 4 << 20

# For the holes in the smallest budget, whose few tensors each end inside a page.
MAX_MARGIN_BYTES = 128 << 20

# For results that the user keeps from one call to the next, such as the loss.
CREEP_BYTES = 1 << 20

# Of any limit, left for the partly empty pages of the allocator's small pool. Derived: four of its pages.
SMALL_POOL_BYTES = 8 << 20

# A hole of this size serves most tensors as well as new memory would.
USEFUL_BYTES = 64 << 20

# Tensors that may be moved for one allocation.
MAX_SLIDES = 256

# The pinned pool grows by at least this fraction of itself, up to a limit.
GROWTH_SHARE, MAX_GROWTH_BYTES = 32, 64 << 20

# It waits for the CPU rather than outgrow its busiest moment by more than this fraction.
PATIENCE_SHARE = 32

# Pinned in one call. Giving back a part of a slab means pinning the rest again.
MAX_SLAB_BYTES = 256 << 20

# ----------------------------------------------------------------------------------------------------------------------
# Mixtures of experts. `desktop.py stream` shows what is fetched.
# ----------------------------------------------------------------------------------------------------------------------

# An expert's busyness is the share of ops that have wanted it, in which each op counts this much of the next.
BUSY_DECAY = 0.9

# It takes the place of another on the device if it is busier by this much.
BUSY_MARGIN = 0.1

# ----------------------------------------------------------------------------------------------------------------------
# The disk. `larger_than_ram.py` and `tiered.py` show its speed.
# ----------------------------------------------------------------------------------------------------------------------

# Each disk queue's buffer takes at most this fraction of the budget.
BOUNCE_SHARE = 16

# It has the first of these sizes, and grows to the second as far as that is only this fraction of the budget.
USUAL_BOUNCE_BYTES, MAX_BOUNCE_BYTES, LARGE_BOUNCE_SHARE = 4 << 20, 16 << 20, 512

# Each queue has up to so many requests in flight. `disk.py` sets their speed beside that of fio.
DISK_DEPTH = 8

# A transfer straight to or from RAM is cut into requests of this size. Each costs Python's time and a thread's waking,
# and the system cuts it further for the drive.
DIRECT_REQUEST_BYTES = 8 << 20

# A queue's buffer is shared among requests only as far as each gets this much of it.
MIN_SHARE_BYTES = 1 << 20

# A large value passes through RAM this much at a time.
PART_BYTES = 8 << 20

# This fraction of a table's RAM is the store's, for buffers and indices.
STORE_SHARE = 4

# This fraction is for the rows in passing, and what the allocator keeps.
SLACK_SHARE = 8

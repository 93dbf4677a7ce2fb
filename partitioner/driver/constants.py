"""The driver's tuning constants. They decide how fast a step is and what memory it takes.

A comment names the source of a value that is derived or published. Any other was set by judgement or by trials
on CPUs, and none has been fitted to a GPU. Each group names the benchmarks, in `tests/benchmarks/`, that
show its effect.
"""

# ----------------------------------------------------------------------------------------------------------------------
# When to plan. `planning.py` and `recording.py` show what planning costs.
# ----------------------------------------------------------------------------------------------------------------------

# A smaller graph is not worth solving until it comes again.
SMALL_OPS = 200

# A larger one is left to the linear-time planner.
MAX_SOLVED_OPS = 50_000

# Schedules that are kept of one graph.
MAX_VARIANTS = 8

# Values that a graph does not use may crowd it down to this fraction of the room.
MIN_ROOM_SHARE = 4

# This fraction of the room is spared for other memory that creeps, such as a list of losses. That would otherwise cost
# a new schedule on every call.
CREEP_SHARE = 128

# The same for sizes that creep, as a cache of keys and values does with each token.
SIZE_CREEP_SHARE = 32

# Micro-batches that a step remembers.
MAX_EXPECTATIONS = 32

# A policy serves batches whose bytes are within these multiples of its own.
SIZE_TOLERANCE = 0.3, 1.15

# The same, while even the larger batch would leave half of the room free with nothing moved.
AMPLE_TOLERANCE = 0.1, 4

# A segment of new sizes is not lowered just to find its floor, if it has this many times the room of an earlier one's.
FLOOR_MARGIN = 2

# Earlier segments with the same ops whose schedules are tried on new sizes.
MAX_RELATIVES = 8

# A policy also serves rooms within these multiples of its own.
ROOM_TOLERANCE = 0.97, 1.1

# A lossy option that did not pay is priced again for a micro-batch this much larger.
REPRICE_GROWTH = 1.15

# A smaller graph is solved in about the time that it takes to look up.
MIN_CACHED_OPS = 200

# With more ops than this in a micro-batch, settings are compared by the solver's estimates, and not by whole plans.
ESTIMATED_OPS = 1000

# Calls without gradients run directly in this fraction of the memory that the step's plans do not need.
DIRECT_SHARE = 2

# A longer tape is not run early for the sake of that, since its plan may do better with the rest in view.
MAX_OPS_BEFORE_DIRECT = 100

# ----------------------------------------------------------------------------------------------------------------------
# The RAM that caches take. `gpt2_memory.py` shows whether the whole process keeps its budget.
# ----------------------------------------------------------------------------------------------------------------------

# Over all of one step's graphs.
MAX_KEPT_OPS = 300_000

# What keeping an op costs: its record, its place in a graph, and its line of a schedule.
OP_BYTES = 3 << 10

# A segment that runs another's schedule on its own sizes costs this fraction of that.
RESIZED_SHARE = 4

# What keeping a signature costs, or a view's layout.
SHAPE_BYTES = 2 << 10

# The fraction of the caches' room that is for those.
SHAPES_SHARE = 4

# However large they are. With fewer, a loop that alternates between graphs would plan on every call.
STEPS_KEPT = 3

# What is counted moves in steps this large, since each move may cost a new plan.
GRAIN_BYTES = 16 << 20

# ----------------------------------------------------------------------------------------------------------------------
# Room on a GPU. `on_cuda.py full-card` shows how much of the card is used, and how often the allocator runs short.
# ----------------------------------------------------------------------------------------------------------------------

# Derived: a loss outside the step holds about so many tensors the size of the model's output, as its log-probabilities
# and two gradients.
LOSS_COPIES = 3

# This fraction of the budget is left free after an out-of-memory error. It doubles with each further one.
RETRY_SHARE = 16

# Such errors in a row with no op done between them. The last try has the device to itself.
MAX_STUCK = 3

# Values that a schedule does not use may crowd it down to this fraction of the host.
MIN_HOST_SHARE = 2

# The fractions of the budget that are given up to a strained allocator at a time, and at most.
HEADROOM_STEP_SHARE, MAX_HEADROOM_SHARE = 32, 4

# Calm steps before some is taken back. It doubles each time that proves too soon.
FIRST_PATIENCE = 4

# In a row, before any is given up. The first steps move the model in, and a longer batch needs new pages.
STRAINED_STEPS = 3

# Steps whose need for pinned memory is remembered.
REMEMBERED_STEPS = 64

# The pinned memory that is kept over what steady steps need. It doubles whenever what was given back is needed again.
FIRST_EXCESS = 1 / 16

# The same while new shapes keep coming, since a longer batch may be next.
VARYING_EXCESS = 1

# ----------------------------------------------------------------------------------------------------------------------
# Layouts. `layouts.py` shows their time and memory.
# ----------------------------------------------------------------------------------------------------------------------

# Gradients that are averaged together. Published: DDP's default size. It is no more than this fraction of the budget.
BUCKET_BYTES, BUCKET_SHARE = 25 << 20, 16

# Rewritten graphs that a process remembers.
MAX_TEMPLATES = 32

# A user hears of planning that has taken this long, and again after ever longer waits. A graph of fewer ops is planned
# well inside that time, and is not worth a thread to watch it.
PROGRESS_SECONDS, PROGRESS_OPS = 2.0, 500

# A compiled model's result stays ours if it takes this fraction of the budget, since a loss holds several copies of it.
# A small one is not worth that: the chunked loss begins at the same size.
LINGERING_SHARE = 8
MIN_LINGERING_BYTES = 1 << 20

# Between steps, a plain tensor that is copied into one of ours passes through in tiles if it takes over this fraction
# of the budget.
LOAD_SHARE = 4

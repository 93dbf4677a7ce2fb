"""The libraries that a job's processes are forked with. CUDA must not have been started by then."""

import os
import sys

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
sys.modules["torchao"] = None  # Transformers would import it, which starts CUDA

import torch._dynamo  # noqa: E402, F401
import transformers.models.gpt2.modeling_gpt2  # noqa: E402
import transformers.models.llama.modeling_llama  # noqa: E402, F401

// Gives values to the stand-in's kernels. Each CUDA op first runs as PyTorch wrote it, so that its checks, strides,
// scratch and use of the generator are real. Then its CPU kernel, or its twin in twins.py, fills in the results.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>

extern "C" {
void* standin_bytes(const void*);
int64_t standin_mute(int);
int standin_is_muted();
}

namespace {
using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
thread_local uint64_t philox[2];  // the generator's seed and offset before the current op

struct Muted {
  int64_t before = standin_mute(1);

  bool launched() const { return standin_mute(0) != before; }

  ~Muted() { standin_mute(-1); }
};

Tensor alias(const Tensor& t) {
  if (!t.defined() || !t.is_cuda()) return t;
  auto options = at::TensorOptions().dtype(t.dtype());
  if (!t.numel()) return at::empty_strided(t.sizes(), t.strides(), options);
  Tensor host = at::from_blob(standin_bytes(t.const_data_ptr()), t.sizes(), t.strides(), options);
  host._set_conj(t.is_conj());
  host._set_neg(t.is_neg());
  return host;
}

template <class F>
IValue map_tensors(const IValue& value, F&& f) {
  if (value.isTensor()) return f(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, f));
  return list;
}

// Puts the CPU's result into the CUDA op's.
void fill(IValue& result, const IValue& values, bool shaped_by_data) {
  if (values.isNone()) return;
  if (result.isList() && values.isList()) {
    for (size_t i = 0; i < result.toListRef().size(); i++) {
      IValue item = result.toListRef()[i];
      fill(item, values.toListRef()[i], shaped_by_data);
    }
  } else if (!result.isTensor()) {
    result = values;
  } else if (const Tensor& to = result.toTensor(), &from = values.toTensor(); to.defined() && from.defined()) {
    if (shaped_by_data && to.sizes() != from.sizes()) to.resize_(from.sizes());
    if (to.numel() && from.numel()) alias(to).copy_(to.numel() == from.numel() ? from.reshape(to.sizes()) : from);
  }
}

struct WithValues final : c10::OperatorKernel {
  c10::SafeKernelFunction original;
  std::optional<c10::OperatorHandle> twin;
  bool is_copy, random, shaped_by_data;

  WithValues(const c10::OperatorHandle& op, std::optional<c10::OperatorHandle> twin)
      : original(op.getComputedKernelForDispatchKey(DispatchKey::CUDA)),
        twin(twin),
        is_copy(op.operator_name().name == "aten::copy_"),
        random(op.hasTag(at::Tag::nondeterministic_seeded)),
        shaped_by_data(op.hasTag(at::Tag::dynamic_output_shape)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    if (standin_is_muted()) return original.callBoxed(op, keys, stack);
    const auto& schema = op.schema();
    c10::Stack args(stack->end() - schema.arguments().size(), stack->end());
    if (is_copy && args[0].toTensor().is_cuda() != args[1].toTensor().is_cuda())
      return original.callBoxed(op, keys, stack);
    if (random) {
      at::Device card(at::kCUDA);  // the current one, unless an argument is on another
      for (const IValue& arg : args)
        if (arg.isTensor() && arg.toTensor().defined() && arg.toTensor().is_cuda()) card = arg.toTensor().device();
      at::Generator generator = at::globalContext().defaultGenerator(card);
      for (const IValue& arg : args)
        if (arg.isGenerator()) generator = arg.toGenerator();
      philox[0] = generator.current_seed(), philox[1] = generator.get_offset();
    }
    {
      Muted muted;
      original.callBoxed(op, keys, stack);
      if (!muted.launched()) return;
    }
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset | c10::python_ks);
    std::vector<std::pair<Tensor, Tensor>> written;
    for (size_t i = 0; i < args.size(); i++) {
      const auto& argument = schema.arguments()[i];
      bool writes =
          (argument.alias_info() && argument.alias_info()->isWrite()) || argument.name().starts_with("running_");
      if (args[i].isDevice()) args[i] = at::Device(at::kCPU);
      if (argument.name() == "generator")
        args[i] =
            at::detail::createCPUGenerator((philox[0] * 0x9E3779B97F4A7C15 + philox[1]) * 0xD1342543DE82EF95 >> 32);
      args[i] = map_tensors(args[i], [&](const Tensor& t) {  // 16-bit floats are computed in 32, as on a card
        if (writes && shaped_by_data && t.defined())
          written.emplace_back(t, at::empty_strided({0}, {1}, t.options().device(at::kCPU)));
        if (writes && shaped_by_data && t.defined()) return written.back().second;
        if (is_copy || !t.defined() || !at::isReducedFloatingType(t.scalar_type())) return alias(t);
        Tensor wide = alias(t).to(at::kFloat);
        if (writes) written.emplace_back(t, wide);
        return wide;
      });
      if (argument.name() == "dtype" && args[i].isInt() && at::isReducedFloatingType(args[i].toScalarType()))
        args[i] = at::kFloat;
    }
    twin.value_or(op).callBoxed(args);
    for (auto& [tensor, values] : written) {
      IValue to = tensor;
      fill(to, values, shaped_by_data);
    }
    if (twin) args = args[0].toListRef().vec();
    auto results = stack->end() - schema.returns().size();
    for (size_t i = 0; i < args.size(); i++)
      if (!schema.returns()[i].alias_info()) fill(results[i], args[i], shaped_by_data);
  }
};
}  // namespace

extern "C" uint64_t standin_philox(int i) { return philox[i]; }

extern "C" void standin_give_values(const char* name, const char* overload, const char* twin) {
  auto& dispatcher = c10::Dispatcher::singleton();
  auto op = dispatcher.findSchemaOrThrow(name, overload);
  auto kernel = std::make_unique<WithValues>(op, dispatcher.findSchema({twin, overload}));
  new c10::RegistrationHandleRAII(dispatcher.registerImpl(op.operator_name(), DispatchKey::CUDA,
                                                          c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)),
                                                          {}, nullptr, "standin"));
}

// Launches compiled GPU kernels so that each may start while the one before it still runs (programmatic dependent
// launch), which JAX's Triton runtime cannot ask for. The driver is opened at run time: building needs no CUDA.

#include <dlfcn.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#include "pallas_kernels/native/host.h"
#include "xla/ffi/api/ffi.h"

namespace pallas_kernels {
namespace {

namespace ffi = xla::ffi;

// The driver's ABI, as far as it is used here.
struct LaunchAttribute {
  int32_t id, padding, value, rest[15];
};
struct LaunchConfig {
  uint32_t grid[3], block[3], shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  uint32_t attribute_count;
};
struct alignas(128) Argument {  // as large as the largest, a tensor map
  char bytes[128];
};
constexpr int kMayStartEarly = 6, kMaxSharedBytes = 8, kSharedCarveout = 9, kPromote128Bytes = 2;

void* driver_symbol(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* symbol = driver ? dlsym(driver, name) : nullptr;
  if (!symbol) throw std::runtime_error(std::string("the CUDA driver, libcuda.so.1, has no ") + name);
  return symbol;
}

template <class... Arguments> void check(const char* name, void* function, Arguments... arguments) {
  const int status = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  if (status == 0) return;
  const char* text = nullptr;
  reinterpret_cast<int (*)(int, const char**)>(driver_symbol("cuGetErrorString"))(status, &text);
  throw std::runtime_error(std::string(name) + " failed: " + (text ? text : std::to_string(status)));
}

#define DRIVER(name, ...)                                   \
  do {                                                      \
    static void* const name##_entry = driver_symbol(#name); \
    check(#name, name##_entry, __VA_ARGS__);                \
  } while (false)

// One parameter of a kernel. `Parameter` in triton_support/overlap.py has the same fields.
struct Parameter {
  enum Kind : int32_t { kValue, kBuffer, kWindow } kind;
  int32_t element_type, swizzle, rank;
  int64_t value;
  uint64_t shape[5], strides[5];  // innermost first; strides are in bytes, from the second axis on
  uint32_t block[5];
};

struct Kernel {
  std::string name, cubin;
  uint32_t threads, shared_bytes;
  std::map<void*, void*> loaded;  // by context
};

struct Call {
  Kernel* kernel;
  uint32_t grid[3];
  std::vector<Parameter> parameters;
};

// Entries are never removed, so pointers to them stay valid.
std::mutex registry;
std::unordered_map<int64_t, Kernel> kernels;
std::unordered_map<int64_t, Call> calls;

const Call& find_call(int64_t id) {
  const std::lock_guard lock(registry);
  const auto found = calls.find(id);
  if (found == calls.end()) throw std::runtime_error("this program's GPU kernels were compiled in another process");
  return found->second;
}

void* function_in(void* context, Kernel& kernel) {
  {
    const std::lock_guard lock(registry);
    if (void* function = kernel.loaded[context]) return function;
  }
  // Not under the lock: loading may wait for a device whose collective needs another thread's launch.
  void *module = nullptr, *function = nullptr;
  DRIVER(cuModuleLoadData, &module, kernel.cubin.data());
  DRIVER(cuModuleGetFunction, &function, module, kernel.name.c_str());
  DRIVER(cuFuncSetAttribute, function, kMaxSharedBytes, static_cast<int>(kernel.shared_bytes));
  DRIVER(cuFuncSetAttribute, function, kSharedCarveout, 100);  // kernels share a processor only at equal carve-outs
  const std::lock_guard lock(registry);
  return kernel.loaded[context] = function;
}

struct CurrentContext {
  void* context;
  explicit CurrentContext(void* stream) {
    DRIVER(cuStreamGetCtx, stream, &context);
    DRIVER(cuCtxPushCurrent_v2, context);
  }
  ~CurrentContext() {
    static void* const pop = driver_symbol("cuCtxPopCurrent_v2");
    reinterpret_cast<int (*)(void**)>(pop)(&context);
  }
};

void launch(int64_t id, void* stream, void* const* buffers, size_t buffer_count) {
  const Call& call = find_call(id);
  const CurrentContext current(stream);
  thread_local std::vector<Argument> values;
  thread_local std::vector<void*> addresses;
  values.resize(call.parameters.size());
  addresses.clear();
  size_t taken = 0;
  for (const Parameter& p : call.parameters) {
    void* value = addresses.emplace_back(&values[addresses.size()]);
    if (p.kind == Parameter::kValue) {
      std::memcpy(value, &p.value, sizeof p.value);
    } else if (taken == buffer_count) {
      throw std::runtime_error(call.kernel->name + " takes more buffers than it was given");
    } else if (p.kind == Parameter::kBuffer) {
      std::memcpy(value, &buffers[taken++], sizeof(void*));
    } else {
      static const uint32_t dense[5] = {1, 1, 1, 1, 1};
      DRIVER(cuTensorMapEncodeTiled, value, p.element_type, p.rank, buffers[taken++], p.shape, p.strides, p.block,
             dense, 0, p.swizzle, kPromote128Bytes, 0);
    }
  }
  const LaunchAttribute early = {kMayStartEarly, 0, 1, {}};
  const LaunchConfig config = {
      {call.grid[0], call.grid[1], call.grid[2]}, {call.kernel->threads, 1, 1}, call.kernel->shared_bytes, stream,
      &early, 1};
  DRIVER(cuLaunchKernelEx, &config, function_in(current.context, *call.kernel), addresses.data(), nullptr);
}

ffi::Error handle(void* stream, ffi::RemainingArgs inputs, ffi::RemainingRets outputs, int64_t id) {
  thread_local std::vector<void*> buffers;
  buffers.clear();
  for (size_t i = 0; i < inputs.size(); ++i) buffers.push_back(inputs.get<ffi::AnyBuffer>(i)->untyped_data());
  for (size_t i = 0; i < outputs.size(); ++i) buffers.push_back(outputs.get<ffi::AnyBuffer>(i).value()->untyped_data());
  try {
    launch(id, stream, buffers.data(), buffers.size());
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

}  // namespace

EXPORT void pallas_cuda_add_kernel(int64_t id, const char* name, const char* cubin, size_t size, uint32_t threads,
                                   uint32_t shared_bytes) {
  const std::lock_guard lock(registry);
  kernels.try_emplace(id, Kernel{name, std::string(cubin, size), threads, shared_bytes, {}});
}

EXPORT void pallas_cuda_add_call(int64_t id, int64_t kernel, const uint32_t* grid, const void* parameters,
                                 size_t count) {
  const std::lock_guard lock(registry);
  const auto* first = static_cast<const Parameter*>(parameters);
  calls.try_emplace(id, Call{&kernels.at(kernel), {grid[0], grid[1], grid[2]}, {first, first + count}});
}

// What the handler does, without XLA. Returns null, or what went wrong.
EXPORT const char* pallas_cuda_launch_now(int64_t id, void* stream, void* const* buffers, size_t count) {
  thread_local std::string message;
  try {
    launch(id, stream, buffers, count);
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

EXPORT XLA_FFI_Error* pallas_cuda_launch(XLA_FFI_CallFrame* call_frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pallas_cuda_launch, handle,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>().RemainingArgs().RemainingRets().Attr<int64_t>("call"));

}  // namespace pallas_kernels

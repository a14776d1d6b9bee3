#include "launch.h"

#include <dlfcn.h>

#include <cstring>
#include <stdexcept>

#include "driver.h"

namespace gb {
namespace {

constexpr size_t kMaxArgumentBytes = 4096;  // what every driver takes
constexpr size_t kMaxArguments = 128;

void* find(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  void* address = library ? dlsym(library, name) : nullptr;
  if (!address) throw std::runtime_error(std::string("the CUDA driver does not provide ") + name);
  return address;
}

// A driver function that throws unless it succeeds.
template <typename... Arguments>
class Function {
 public:
  explicit Function(const char* name) : name_(name), address_(reinterpret_cast<int (*)(Arguments...)>(find(name))) {}

  void operator()(Arguments... arguments) const {
    const int status = address_(arguments...);
    if (status == 0) return;
    const char* text = nullptr;
    reinterpret_cast<int (*)(int, const char**)>(find("cuGetErrorName"))(status, &text);
    throw std::runtime_error(std::string(name_) + " failed with " + (text ? text : std::to_string(status)));
  }

 private:
  const char* name_;
  int (*address_)(Arguments...);
};

// A thread that has made no call into the CUDA runtime has no context yet, though torch says that it has a device.
void enter(void* context) {
  static const Function<void**> get("cuCtxGetCurrent");
  static const Function<void*> set("cuCtxSetCurrent");
  void* current = nullptr;
  get(&current);
  if (current != context) set(context);
}

void encode(driver::TensorMap& map, uintptr_t address, const Matrix& matrix) {
  using namespace driver;
  static const Function<TensorMap*, int, uint32_t, uintptr_t, const uint64_t*, const uint64_t*, const uint32_t*,
                        const uint32_t*, int, int, int, int>
      encode_tiled("cuTensorMapEncodeTiled");
  const auto& [place, rows, row_bytes, stride_bytes, box_rows] = matrix;
  const uint64_t sizes[] = {row_bytes, rows}, strides[] = {stride_bytes};
  const uint32_t box[] = {128, box_rows}, steps[] = {1, 1};
  encode_tiled(&map, kUint8, 2, address, sizes, strides, box, steps, kNoInterleave, kSwizzle128, kPromoteTo256,
               kFillWithZeros);
}

template <typename Stored, typename Member>
void check_inside(const Members<Member>& members, size_t bytes) {
  for (const auto& [offset, member] : members) {
    if (offset > bytes || bytes - offset < sizeof(Stored) || offset % alignof(Stored)) {
      throw std::invalid_argument("a pointer or tensor map is misaligned, or lies outside the arguments");
    }
  }
}

}  // namespace

Kernel::Kernel(uintptr_t function, int device, unsigned threads, unsigned shared_bytes)
    : function(reinterpret_cast<void*>(function)), threads(threads), shared_bytes(shared_bytes) {
  int handle = 0;
  Function<int*, int>{"cuDeviceGet"}(&handle, device);
  Function<void**, int>{"cuDevicePrimaryCtxRetain"}(&context, handle);
}

Kernel::Kernel(std::string_view cubin, const std::string& name, int device, unsigned threads, unsigned shared_bytes,
               bool prefers_shared)
    : Kernel(0, device, threads, shared_bytes) {
  void* module = nullptr;
  enter(context);
  Function<void**, const void*>{"cuModuleLoadData"}(&module, cubin.data());
  Function<void**, void*, const char*>{"cuModuleGetFunction"}(&function, module, name.c_str());
  const Function<void*, int, int> set("cuFuncSetAttribute");
  set(function, driver::kMaxDynamicSharedBytes, shared_bytes);
  // Kernels that divide an SM's memory alike can overlap on it.
  if (prefers_shared) set(function, driver::kPreferredSharedPercent, 100);
}

Launch::Launch(const Kernel& kernel, unsigned ctas, unsigned cluster, std::string_view constants,
               Members<Place> pointers, Members<Matrix> tensor_maps, std::vector<size_t> starts, bool starts_early)
    : kernel_(kernel),
      ctas_(ctas),
      cluster_(cluster),
      constants_(constants),
      pointers_(std::move(pointers)),
      tensor_maps_(std::move(tensor_maps)),
      starts_(std::move(starts)),
      starts_early_(starts_early) {
  if (constants_.size() > kMaxArgumentBytes || starts_.size() > kMaxArguments) {
    throw std::invalid_argument("a launch has too many arguments");
  }
  for (const size_t start : starts_) {
    if (start >= constants_.size()) throw std::invalid_argument("an argument starts outside the arguments");
  }
  check_inside<uintptr_t>(pointers_, constants_.size());
  check_inside<driver::TensorMap>(tensor_maps_, constants_.size());
}

void Launch::run(const std::vector<uintptr_t>& addresses, uintptr_t stream) const {
  using namespace driver;
  static const Function<const LaunchConfig*, void*, void**, void**> launch("cuLaunchKernelEx");
  enter(kernel_.context);
  const auto address_of = [&](const Place& place) { return addresses.at(place.first) + place.second; };
  TensorMap arguments[kMaxArgumentBytes / sizeof(TensorMap)];
  char* const bytes = reinterpret_cast<char*>(arguments);
  std::memcpy(bytes, constants_.data(), constants_.size());
  for (const auto& [offset, place] : pointers_) {
    const uintptr_t address = address_of(place);
    std::memcpy(bytes + offset, &address, sizeof(address));
  }
  for (const auto& [offset, matrix] : tensor_maps_) {
    encode(*reinterpret_cast<TensorMap*>(bytes + offset), address_of(std::get<Place>(matrix)), matrix);
  }

  LaunchAttribute attributes[2];
  LaunchConfig config{
      {ctas_, 1, 1}, {kernel_.threads, 1, 1}, kernel_.shared_bytes, reinterpret_cast<void*>(stream), attributes, 0};
  if (starts_early_) attributes[config.attribute_count++] = {kProgrammaticStreamSerialization, {1}};
  if (cluster_) attributes[config.attribute_count++] = {kClusterDimension, {cluster_, 1, 1}};
  void* parameters[kMaxArguments];
  for (size_t i = 0; i < starts_.size(); ++i) parameters[i] = bytes + starts_[i];
  launch(&config, kernel_.function, parameters, nullptr);
}

}  // namespace gb

#include "launch.h"

#include <dlfcn.h>

#include <cstring>
#include <stdexcept>

#include "driver.h"

namespace gb {
namespace {

constexpr size_t kArgumentMaps = 6;  // room for a kernel's struct, counted in the tensor maps that it is aligned for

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

void encode(driver::TensorMap& map, uintptr_t address, const Boxes& boxes) {
  using namespace driver;
  static const Function<TensorMap*, int, uint32_t, uintptr_t, const uint64_t*, const uint64_t*, const uint32_t*,
                        const uint32_t*, int, int, int, int>
      encode_tiled("cuTensorMapEncodeTiled");
  const auto [rows, row_bytes, stride_bytes, box_rows] = boxes;
  const uint64_t sizes[] = {row_bytes, rows}, strides[] = {stride_bytes};
  const uint32_t box[] = {128, static_cast<uint32_t>(box_rows)}, steps[] = {1, 1};
  encode_tiled(&map, kUint8, 2, address, sizes, strides, box, steps, kNoInterleave, kSwizzle128, kPromoteTo256,
               kFillWithZeros);
}

}  // namespace

Kernel::Kernel(std::string_view cubin, const std::string& name, int device, unsigned threads, unsigned shared_bytes)
    : threads(threads), shared_bytes(shared_bytes) {
  int handle = 0;
  void* module = nullptr;
  Function<int*, int>{"cuDeviceGet"}(&handle, device);
  Function<void**, int>{"cuDevicePrimaryCtxRetain"}(&context, handle);
  enter(context);
  Function<void**, const void*>{"cuModuleLoadData"}(&module, cubin.data());
  Function<void**, void*, const char*>{"cuModuleGetFunction"}(&function, module, name.c_str());
  const Function<void*, int, int> set("cuFuncSetAttribute");
  set(function, driver::kMaxDynamicSharedBytes, shared_bytes);
  // Kernels that divide a multiprocessor's memory alike can overlap on it.
  set(function, driver::kPreferredSharedPercent, 100);
}

Launch::Launch(const Kernel& kernel, unsigned blocks, std::vector<Place> places, std::string_view constants,
               unsigned cluster, std::vector<Boxes> boxes)
    : kernel_(kernel),
      blocks_(blocks),
      cluster_(cluster),
      places_(std::move(places)),
      boxes_(std::move(boxes)),
      constants_(constants) {
  const size_t maps = boxes_.size(), rest_bytes = (places_.size() - maps) * sizeof(uintptr_t) + constants_.size();
  if (places_.size() < maps ||
      maps * sizeof(driver::TensorMap) + rest_bytes > kArgumentMaps * sizeof(driver::TensorMap)) {
    throw std::invalid_argument("a launch has fewer places than tensor maps, or too many arguments");
  }
}

void Launch::run(const std::vector<uintptr_t>& addresses, uintptr_t stream) const {
  using namespace driver;
  static const Function<const LaunchConfig*, void*, void**, void**> launch("cuLaunchKernelEx");
  enter(kernel_.context);
  TensorMap arguments[kArgumentMaps] = {};
  char* rest = reinterpret_cast<char*>(arguments + boxes_.size());
  for (size_t i = 0; i < places_.size(); ++i) {
    const uintptr_t address = addresses.at(places_[i].first) + places_[i].second;
    if (i < boxes_.size()) {
      encode(arguments[i], address, boxes_[i]);
    } else {
      std::memcpy(rest, &address, sizeof(address));
      rest += sizeof(address);
    }
  }
  std::memcpy(rest, constants_.data(), constants_.size());

  const LaunchAttribute attributes[] = {{kProgrammaticStreamSerialization, {1}}, {kClusterDimension, {cluster_, 1, 1}}};
  const LaunchConfig config{
      {blocks_, 1, 1}, {kernel_.threads, 1, 1}, kernel_.shared_bytes, reinterpret_cast<void*>(stream), attributes, 2};
  void* parameters[] = {arguments};
  launch(&config, kernel_.function, parameters, nullptr);
}

}  // namespace gb

// CUDA kernels, loaded and launched through the driver, which is bound at run time.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

namespace gb {

// A function of a compiled module, on one device. Never unloaded: a captured graph may outlive everything else.
struct Kernel {
  Kernel(std::string_view cubin, const std::string& name, int device, unsigned threads, unsigned shared_bytes,
         bool prefers_shared);
  // One that Triton has loaded into the device's primary context.
  Kernel(uintptr_t function, int device, unsigned threads, unsigned shared_bytes);

  void* context = nullptr;
  void* function = nullptr;
  unsigned threads, shared_bytes;
};

// An address: which of those that a call gives, and a count of bytes beyond it.
using Place = std::pair<size_t, size_t>;

// A matrix that TMA copies in boxes 128 bytes wide: its rows, the bytes in a row and between rows, and a box's rows.
using Matrix = std::tuple<Place, uint64_t, uint64_t, uint64_t, uint32_t>;

// Members of a kernel's argument that depend on the call's addresses, each with its offset.
template <typename Member>
using Members = std::vector<std::pair<size_t, Member>>;

// The kernel's arguments are `constants`, with the pointers and tensor maps written over them. Each begins at one of
// `starts`. A kernel that `starts_early` must wait for the one before it. A `cluster` of 0 is none.
class Launch {
 public:
  Launch(const Kernel& kernel, unsigned ctas, unsigned cluster, std::string_view constants, Members<Place> pointers,
         Members<Matrix> tensor_maps, std::vector<size_t> starts, bool starts_early);

  // Safe to call from several threads.
  void run(const std::vector<uintptr_t>& addresses, uintptr_t stream) const;

 private:
  Kernel kernel_;
  unsigned ctas_, cluster_;
  std::string constants_;
  Members<Place> pointers_;
  Members<Matrix> tensor_maps_;
  std::vector<size_t> starts_;
  bool starts_early_;
};

// The launches that make up one GEMM.
struct Sequence {
  void run(const std::vector<uintptr_t>& addresses, uintptr_t stream) const {
    for (const Launch& launch : launches) launch.run(addresses, stream);
  }

  std::vector<Launch> launches;
};

}  // namespace gb

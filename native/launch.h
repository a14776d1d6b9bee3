// Our own CUDA kernels, loaded and launched through the driver, which is bound at run time.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace gb {

// A function of a compiled module, on one device. Never unloaded: a captured graph may outlive everything else.
struct Kernel {
  Kernel(std::string_view cubin, const std::string& name, int device, unsigned threads, unsigned shared_bytes);

  void* context = nullptr;
  void* function = nullptr;
  unsigned threads, shared_bytes;
};

// A matrix that a kernel fetches in boxes 128 bytes wide: its rows, the bytes in a row and between rows, a box's rows.
using Boxes = std::array<uint64_t, 4>;

// An address: which of those that a call gives, and a count of bytes beyond it.
using Place = std::pair<size_t, size_t>;

// The kernel takes a single struct: a tensor map for each of `boxes`, at the first `places`; the other places'
// addresses; then `constants`. It may start early, and so must wait for the kernel before it.
class Launch {
 public:
  Launch(const Kernel& kernel, unsigned blocks, std::vector<Place> places, std::string_view constants, unsigned cluster,
         std::vector<Boxes> boxes);

  // Safe to call from several threads.
  void run(const std::vector<uintptr_t>& addresses, uintptr_t stream) const;

 private:
  Kernel kernel_;
  unsigned blocks_, cluster_;
  std::vector<Place> places_;
  std::vector<Boxes> boxes_;
  std::string constants_;
};

// The launches that make up one product.
struct Sequence {
  void run(const std::vector<uintptr_t>& addresses, uintptr_t stream) const {
    for (const Launch& launch : launches) launch.run(addresses, stream);
  }

  std::vector<Launch> launches;
};

}  // namespace gb

// Our own CUDA kernels, loaded and launched through the driver, which is bound at run time.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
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

// The kernel takes a single struct: a tensor map for each of `boxes`, made from the first addresses that `run` is given;
// the other addresses; then `constants`. It may start early, and so must wait for the kernel before it.
class Launch {
 public:
  Launch(const Kernel& kernel, unsigned blocks, unsigned cluster, std::vector<Boxes> boxes, std::string_view constants);

  // Safe to call from several threads.
  void run(const std::vector<uintptr_t>& addresses, uintptr_t stream) const;

 private:
  Kernel kernel_;
  unsigned blocks_, cluster_;
  std::vector<Boxes> boxes_;
  std::string constants_;
};

}  // namespace gb

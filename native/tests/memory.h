// Memory that the library under test can read: the GPU's, or the host's for a stand-in.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <cstring>

#include "cases.h"

class Buffer {
 public:
  template <typename T>
  explicit Buffer(const std::vector<T>& values) : bytes_(values.size() * sizeof(T)) {
    if (on_gpu()) {
      call("Malloc", &address_, bytes_ + 1);
    } else {
      address_ = std::malloc(bytes_ + 1);
    }
    copy(address_, values.data());
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { on_gpu() ? call("Free", address_) : std::free(address_); }

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(address_); }
  template <typename T>
  std::vector<T> read() const {
    std::vector<T> values(bytes_ / sizeof(T));
    copy(values.data(), address_);
    return values;
  }

 private:
  static bool on_gpu() { return !cases().runtime.empty(); }

  // CUDA's and HIP's functions differ only in their prefix.
  template <typename... Arguments>
  static void call(const std::string& name, Arguments... arguments) {
    static void* runtime = dlopen(cases().runtime.c_str(), RTLD_NOW);
    void* function = runtime ? dlsym(runtime, (cases().runtime_prefix + name).c_str()) : nullptr;
    if (!function || reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) != 0) {
      throw std::runtime_error(cases().runtime_prefix + name + " failed");
    }
  }

  void copy(void* target, const void* source) const {
    constexpr int kInferDirection = 4;
    if (bytes_ && on_gpu()) call("Memcpy", target, source, bytes_, kInferDirection);
    if (bytes_ && !on_gpu()) std::memcpy(target, source, bytes_);
  }

  size_t bytes_;
  void* address_ = nullptr;
};

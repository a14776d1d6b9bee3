// The launches and library products of a whole pass, which one call makes again at other addresses.
#pragma once

#include <functional>
#include <optional>

#include "launch.h"

namespace gb {

struct Step {
  std::function<void(const std::vector<uintptr_t>& addresses, uintptr_t stream)> run;
};

struct Program {
  // Safe to call from several threads.
  void run(const std::vector<uintptr_t>& addresses, uintptr_t stream) const {
    std::vector<uintptr_t> own;
    for (const auto& [step, places] : steps) {
      own.clear();
      for (const auto& place : places) own.push_back(place ? addresses.at(place->first) + place->second : 0);
      step.run(own, stream);
    }
  }

  // Each with the places of its addresses. A null address has none.
  std::vector<std::pair<Step, std::vector<std::optional<Place>>>> steps;
};

}  // namespace gb

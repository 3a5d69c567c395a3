// The host's waits for the device, and the copies to the host that arrive only with the next wait.
#pragma once

#include <string>
#include <vector>

#include "memory.h"

namespace simulator {

struct LateCopy {
  Tensor target;
  std::vector<char> values;

  void arrive() const {
    std::memcpy(target.data_ptr(), values.data(), values.size());
  }
};

inline auto& late_copies = *new std::vector<LateCopy>;
inline auto& waits_by_cause = *new std::map<std::string, int64_t>;

// Takes back what a copy has just written to the contiguous `target`, until the next wait.
inline void hold_back(const Tensor& target) {
  auto* data = static_cast<char*>(target.data_ptr());
  std::lock_guard lock(tables);
  late_copies.push_back({target, std::vector<char>(data, data + target.nbytes())});
  poison(data, target.nbytes());
}

// The device works in order, so a copy of its own out of `source` finds there what it has copied into it before.
inline void deliver_copies_into(const Tensor& source) {
  std::vector<LateCopy> delivered;  // Freed after the lock, since freeing a tensor may need Python's lock.
  std::lock_guard lock(tables);
  std::vector<LateCopy> remaining;
  for (LateCopy& copy : late_copies) {
    if (copy.target.storage().data() == source.storage().data()) {
      copy.arrive();
      delivered.push_back(std::move(copy));
    } else {
      remaining.push_back(std::move(copy));
    }
  }
  late_copies.swap(remaining);
}

inline void wait_for_device(const std::string& cause) {
  std::vector<LateCopy> delivered;
  std::lock_guard lock(tables);
  waits_by_cause[cause] += 1;
  delivered.swap(late_copies);
  for (const LateCopy& copy : delivered) {
    copy.arrive();
  }
}

}  // namespace simulator

// What the files that check a command's indices share.
#pragma once

#include <stdexcept>

namespace spec_exec {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::out_of_range(message);
}

}  // namespace spec_exec

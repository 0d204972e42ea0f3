#pragma once

namespace embank {

// While this lives, a child that is forked finds /dev/null under the descriptor. A socket stays
// open for as long as any process has it, so a node would otherwise take a dead trainer for
// connected while the workers of its DataLoader linger. Destroy it before the descriptor is closed.
class NotInherited {
 public:
  explicit NotInherited(int descriptor);
  NotInherited(const NotInherited&) = delete;
  NotInherited& operator=(const NotInherited&) = delete;
  ~NotInherited();

 private:
  unsigned descriptor_;
};

}  // namespace embank

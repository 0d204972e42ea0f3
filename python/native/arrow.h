// Arrays of other libraries, received through Arrow's C data interface. Arrow specifies the layout
// of these three structs, so that no library of its own is needed to read them.
#pragma once

#include <cstdint>

namespace embank::python {

struct ArrowSchema {
  const char* format;
  const char* name;
  const char* metadata;
  std::int64_t flags;
  std::int64_t n_children;
  ArrowSchema** children;
  ArrowSchema* dictionary;
  void (*release)(ArrowSchema*);
  void* private_data;
};

struct ArrowArray {
  std::int64_t length;
  std::int64_t null_count;  // -1 if they were not counted.
  std::int64_t offset;
  std::int64_t n_buffers;
  std::int64_t n_children;
  const void** buffers;
  ArrowArray** children;
  ArrowArray* dictionary;
  void (*release)(ArrowArray*);
  void* private_data;
};

struct ArrowArrayStream {
  int (*get_schema)(ArrowArrayStream*, ArrowSchema*);
  int (*get_next)(ArrowArrayStream*, ArrowArray*);
  const char* (*get_last_error)(ArrowArrayStream*);
  void (*release)(ArrowArrayStream*);
  void* private_data;
};

// A struct for a stream to fill, and whose contents must then be released.
template <class Struct>
struct Received : Struct {
  Received() : Struct{} {}
  Received(const Received&) = delete;
  Received& operator=(const Received&) = delete;
  ~Received() {
    if (this->release != nullptr) this->release(this);
  }
};

}  // namespace embank::python

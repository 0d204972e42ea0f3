// The loops of embank.hash_ids. Each reads texts where they lie, and gives a flat array of ids.
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <deque>
#include <system_error>
#include <utility>

#include "core/model/errors.h"
#include "python/native/arrays.h"
#include "python/native/arrow.h"
#include "python/native/bindings.h"
#include "python/native/gil.h"

namespace embank::python {
namespace {

Error not_a_text(std::string_view what, std::size_t position) {
  return invalid_argument("hash_ids takes str or bytes, not ", what, " at position ", position);
}

// Gives the ids that `hash` writes, which must not use Python.
template <class Hash>
nb::object hashed(std::size_t count, Hash hash) {
  const auto ids = Array<Id>::uninitialized(count);
  without_gil([&] { hash(ids.data()); });
  return to_numpy(ids, {count});
}

// Hashes code points as UTF-8. A lone surrogate takes three bytes, as with "surrogatepass".
class CodePointHasher {
 public:
  template <class Unit>
  Id operator()(const Unit* points, std::size_t count) {
    if (bytes_.size() < 4 * count) bytes_.resize(4 * count);
    char* const start = bytes_.data();
    std::uint32_t all_bits = 0;
    for (std::size_t i = 0; i < count; ++i) {
      all_bits |= points[i];
      start[i] = static_cast<char>(points[i]);
    }
    if (all_bits < 0x80) return hash_id({start, count});
    char* end = start;
    for (const std::uint32_t point : std::span(points, count)) {
      const int more = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
      *end++ = static_cast<char>(more == 0 ? point : 0xFF80U >> more | point >> 6 * more);
      for (int i = more - 1; i >= 0; --i) *end++ = static_cast<char>(0x80 | (point >> 6 * i & 63));
    }
    return hash_id({start, end});
  }

 private:
  std::vector<char> bytes_;
};

// No Python code runs before the last text is read, so nothing can change the container meanwhile.
nb::object hash_each(std::span<PyObject* const> objects) {
  constexpr std::size_t kAhead = 16;
  const auto ids = Array<Id>::uninitialized(objects.size());
  CodePointHasher hash_points;
  for (std::size_t i = 0; i < objects.size(); ++i) {
    if (i + kAhead < objects.size()) {
      __builtin_prefetch(objects[i + kAhead]);
      __builtin_prefetch(reinterpret_cast<const char*>(objects[i + kAhead]) + 64);
    }
    PyObject* const text = objects[i] != nullptr ? objects[i] : Py_None;
    if (PyBytes_Check(text)) {
      ids[i] = hash_id({PyBytes_AS_STRING(text), static_cast<std::size_t>(PyBytes_GET_SIZE(text))});
      continue;
    }
    if (!PyUnicode_Check(text)) throw not_a_text(nb::repr(nb::borrow(text)).c_str(), i);
#if PY_VERSION_HEX < 0x030C0000
    if (PyUnicode_READY(text) != 0) throw nb::python_error();
#endif
    const auto size = static_cast<std::size_t>(PyUnicode_GET_LENGTH(text));
    const void* const data = PyUnicode_DATA(text);
    if (PyUnicode_IS_ASCII(text)) {
      ids[i] = hash_id({static_cast<const char*>(data), size});
    } else if (PyUnicode_KIND(text) == PyUnicode_1BYTE_KIND) {
      ids[i] = hash_points(static_cast<const Py_UCS1*>(data), size);
    } else if (PyUnicode_KIND(text) == PyUnicode_2BYTE_KIND) {
      ids[i] = hash_points(static_cast<const Py_UCS2*>(data), size);
    } else {
      ids[i] = hash_points(static_cast<const Py_UCS4*>(data), size);
    }
  }
  return to_numpy(ids, {ids.size()});
}

nb::object hash_list(const nb::list& texts) {
  return hash_each({PySequence_Fast_ITEMS(texts.ptr()), texts.size()});
}

// The elements of a contiguous numpy array, of a dtype that nb::ndarray does not take.
struct Elements {
  explicit Elements(nb::handle array)
      : data(static_cast<const char*>(
            PyLong_AsVoidPtr(nb::object(array.attr("ctypes").attr("data")).ptr()))),
        count(nb::cast<std::size_t>(array.attr("size"))),
        bytes_each(nb::cast<std::size_t>(array.attr("itemsize"))) {}

  const char* data;
  std::size_t count;
  std::size_t bytes_each;
};

nb::object hash_objects(nb::handle array) {
  const Elements all(array);
  return hash_each({reinterpret_cast<PyObject* const*>(all.data), all.count});
}

// The length without the zeros that pad an element.
template <class Unit>
std::size_t unpadded(const Unit* text, std::size_t size) {
  constexpr std::size_t kInWord = sizeof(std::uint64_t) / sizeof(Unit);
  for (std::uint64_t word = 0; size >= kInWord; size -= kInWord) {
    std::memcpy(&word, text + size - kInWord, sizeof word);
    if (word != 0) return size - std::countl_zero(word) / (8 * sizeof(Unit));
  }
  while (size > 0 && text[size - 1] == 0) --size;
  return size;
}

// numpy's "S" has chars, and its "U" has code points.
template <class Unit>
nb::object hash_padded(nb::handle array) {
  const Elements all(array);
  return hashed(all.count, [&](Id* ids) {
    [[maybe_unused]] CodePointHasher hash_points;
    for (std::size_t i = 0; i < all.count; ++i) {
      const auto* const text = reinterpret_cast<const Unit*>(all.data + i * all.bytes_each);
      const std::size_t size = unpadded(text, all.bytes_each / sizeof(Unit));
      if constexpr (sizeof(Unit) == 1) {
        ids[i] = hash_id({text, size});
      } else {
        ids[i] = hash_points(text, size);
      }
    }
  });
}

// numpy's StringDType, or None if an element is missing. Only numpy can unpack one. Its functions
// have fixed places in the table of its C API, so the build needs no headers of numpy 2.
nb::object hash_packed(nb::handle array) {
  struct Unpacked {
    std::size_t size = 0;
    const char* data = nullptr;
  };
  const nb::object table = nb::module_::import_("numpy._core._multiarray_umath").attr("_ARRAY_API");
  void* const* const api = static_cast<void**>(PyCapsule_GetPointer(table.ptr(), nullptr));
  if (api == nullptr) throw nb::python_error();
  const auto load = reinterpret_cast<int (*)(void*, const void*, Unpacked*)>(api[313]);
  const auto acquire_allocator = reinterpret_cast<void* (*)(PyObject*)>(api[316]);
  const auto release_allocator = reinterpret_cast<void (*)(void*)>(api[318]);

  const Elements all(array);
  const nb::object dtype = array.attr("dtype");
  const auto ids = Array<Id>::uninitialized(all.count);
  const std::unique_ptr<void, void (*)(void*)> allocator(acquire_allocator(dtype.ptr()),
                                                         release_allocator);
  for (std::size_t i = 0; i < all.count; ++i) {
    Unpacked text;
    if (load(allocator.get(), all.data + i * all.bytes_each, &text) != 0) return nb::none();
    ids[i] = hash_id({text.data, text.size});
  }
  return to_numpy(ids, {ids.size()});
}

template <class T>
const T* buffer_of(const ArrowArray& array, std::size_t number) {
  return static_cast<const T*>(array.buffers[number]);
}

bool is_null(const ArrowArray& array, std::int64_t i) {
  if (array.null_count == 0 || array.buffers[0] == nullptr) return false;
  const std::int64_t bit = array.offset + i;
  return (buffer_of<std::uint8_t>(array, 0)[bit / 8] >> bit % 8 & 1) == 0;
}

// Reads the elements of Arrow arrays of one type of strings or binaries.
class ArrowTexts {
 public:
  static std::optional<ArrowTexts> of(std::string_view format) {
    if (format == "u" || format == "z") return ArrowTexts(Layout::offsets);
    if (format == "U" || format == "Z") return ArrowTexts(Layout::large_offsets);
    if (format == "vu" || format == "vz") return ArrowTexts(Layout::views);
    if (!format.starts_with("w:")) return std::nullopt;
    ArrowTexts fixed(Layout::fixed);
    std::from_chars(format.data() + 2, format.data() + format.size(), fixed.width_);
    return fixed;
  }

  // The element must not be null.
  Id id_at(const ArrowArray& array, std::int64_t i) const {
    const std::int64_t at = array.offset + i;
    switch (layout_) {
      case Layout::offsets:
        return between(array, buffer_of<std::int32_t>(array, 1) + at);
      case Layout::large_offsets:
        return between(array, buffer_of<std::int64_t>(array, 1) + at);
      case Layout::views:
        return viewed(array, buffer_of<std::uint32_t>(array, 1) + 4 * at);
      case Layout::fixed:
        break;
    }
    return hash_id({buffer_of<char>(array, 1) + at * width_, width_});
  }

 private:
  enum class Layout : std::uint8_t { offsets, large_offsets, views, fixed };

  explicit ArrowTexts(Layout layout) : layout_(layout) {}

  static Id between(const ArrowArray& array, const auto* offsets) {
    const char* const data = buffer_of<char>(array, 2);
    return hash_id({data + offsets[0], data + offsets[1]});
  }

  // A view has the size, and then a short text itself, or a prefix, a buffer and an offset.
  static Id viewed(const ArrowArray& array, const std::uint32_t* view) {
    constexpr std::uint32_t kMostInline = 12;
    return hash_id({view[0] <= kMostInline ? reinterpret_cast<const char*>(view + 1)
                                           : buffer_of<char>(array, 2 + view[2]) + view[3],
                    view[0]});
  }

  Layout layout_;
  std::size_t width_ = 0;
};

// These two fill in the ids from position `first` on.
void hash_plain(const ArrowTexts& texts, const ArrowArray& array, Id* ids, std::size_t first) {
  for (std::int64_t i = 0; i < array.length; ++i) {
    if (is_null(array, i)) throw not_a_text("a null", first + i);
    ids[first + i] = texts.id_at(array, i);
  }
}

template <class Code>
void hash_coded(const ArrowTexts& texts, const ArrowArray& array, Id* ids, std::size_t first) {
  const ArrowArray& words = *array.dictionary;
  // A short slice may have the dictionary of a long column.
  std::vector<Id> known(words.length <= array.length ? words.length : 0);
  for (std::int64_t i = 0; i < std::ssize(known); ++i)
    known[i] = is_null(words, i) ? 0 : texts.id_at(words, i);
  for (std::int64_t i = 0; i < array.length; ++i) {
    if (is_null(array, i)) throw not_a_text("a null", first + i);
    const Code code = buffer_of<Code>(array, 1)[array.offset + i];
    if (std::cmp_less(code, 0) || std::cmp_greater_equal(code, words.length))
      throw not_a_text("an index outside its dictionary", first + i);
    if (is_null(words, code)) throw not_a_text("a null", first + i);
    ids[first + i] = known.empty() ? texts.id_at(words, code) : known[code];
  }
}

std::optional<ArrowTexts> texts_of(const ArrowSchema& schema) {
  return ArrowTexts::of((schema.dictionary != nullptr ? *schema.dictionary : schema).format);
}

nb::object hash_chunks(const ArrowSchema& schema, const ArrowTexts& texts, const auto& chunks) {
  constexpr std::string_view kCodeFormats = "cCsSiIlL";
  constexpr std::array kByCode{hash_coded<std::int8_t>,  hash_coded<std::uint8_t>,
                               hash_coded<std::int16_t>, hash_coded<std::uint16_t>,
                               hash_coded<std::int32_t>, hash_coded<std::uint32_t>,
                               hash_coded<std::int64_t>, hash_coded<std::uint64_t>};
  const auto hash =
      schema.dictionary != nullptr ? kByCode.at(kCodeFormats.find(*schema.format)) : hash_plain;
  std::size_t count = 0;
  for (const ArrowArray& chunk : chunks) count += chunk.length;
  return hashed(count, [&](Id* ids) {
    std::size_t first = 0;
    for (const ArrowArray& chunk : chunks) {
      hash(texts, chunk, ids, first);
      first += chunk.length;
    }
  });
}

// The capsule goes on owning it.
template <class Struct>
Struct& contents_of(nb::handle capsule, const char* name) {
  auto* const contents = static_cast<Struct*>(PyCapsule_GetPointer(capsule.ptr(), name));
  if (contents == nullptr) throw nb::python_error();
  if (contents->release == nullptr) throw invalid_argument("hash_ids got a used ", name);
  return *contents;
}

// These two give None for a type that is not of texts.
nb::object hash_arrow_array(nb::handle schema_capsule, nb::handle array_capsule) {
  const auto& schema = contents_of<ArrowSchema>(schema_capsule, "arrow_schema");
  const auto& array = contents_of<ArrowArray>(array_capsule, "arrow_array");
  const std::optional<ArrowTexts> texts = texts_of(schema);
  return texts ? hash_chunks(schema, *texts, std::span(&array, 1)) : nb::none();
}

nb::object hash_arrow_stream(nb::handle capsule) {
  auto& stream = contents_of<ArrowArrayStream>(capsule, "arrow_array_stream");
  const auto check = [&](int code) {
    if (code == 0) return;
    const char* const why = stream.get_last_error(&stream);
    throw invalid_argument("hash_ids cannot read the Arrow stream: ",
                           why != nullptr ? why : std::generic_category().message(code));
  };
  Received<ArrowSchema> schema;
  check(stream.get_schema(&stream, &schema));
  const std::optional<ArrowTexts> texts = texts_of(schema);
  if (!texts) return nb::none();
  std::deque<Received<ArrowArray>> chunks;
  do check(stream.get_next(&stream, &chunks.emplace_back()));
  while (chunks.back().release != nullptr);
  chunks.pop_back();
  return hash_chunks(schema, *texts, chunks);
}

}  // namespace

void bind_texts(nb::module_& module) {
  module.def("hash_list", hash_list);
  module.def("hash_objects", hash_objects);
  module.def("hash_padded_bytes", hash_padded<char>);
  module.def("hash_padded_str", hash_padded<std::uint32_t>);
  module.def("hash_packed", hash_packed);
  module.def("hash_arrow_array", hash_arrow_array);
  module.def("hash_arrow_stream", hash_arrow_stream);
}

}  // namespace embank::python

// A Highway vector as a lanes type. See scalar_lanes.h, which says what each function does.

namespace hn = hwy::HWY_NAMESPACE;

struct SimdLanes {
  using FloatTag = hn::CappedTag<float, 16>;
  using BitsTag = hn::RebindToUnsigned<FloatTag>;
  using IntegerTag = hn::RebindToSigned<FloatTag>;
  using HalfTag = hn::Rebind<std::uint16_t, FloatTag>;
  using Float = hn::Vec<FloatTag>;
  using Bits = hn::Vec<BitsTag>;
  static constexpr std::size_t kCount = hn::MaxLanes(FloatTag());

  static HWY_INLINE Float number(float value) { return hn::Set(FloatTag(), value); }
  static HWY_INLINE Bits mask(std::uint32_t value) { return hn::Set(BitsTag(), value); }
  static HWY_INLINE Bits count_from(std::uint32_t first) {
    return hn::Iota(BitsTag(), 0) + mask(first);
  }

  static HWY_INLINE Float load(const float* from) { return hn::LoadU(FloatTag(), from); }
  static HWY_INLINE void store(Float value, float* to) { hn::StoreU(value, FloatTag(), to); }
  static HWY_INLINE Bits load(const std::uint16_t* from) {
    return hn::PromoteTo(BitsTag(), hn::LoadU(HalfTag(), from));
  }
  static HWY_INLINE void store(Bits value, std::uint16_t* to) {
    hn::StoreU(hn::DemoteTo(HalfTag(), hn::BitCast(IntegerTag(), value)), HalfTag(), to);
  }

  static HWY_INLINE Float sqrt(Float value) { return hn::Sqrt(value); }

  static HWY_INLINE Float if_less(Float left, Float right, Float yes, Float no) {
    return hn::IfThenElse(left < right, yes, no);
  }
  static HWY_INLINE Bits if_less(Bits left, Bits right, Bits yes, Bits no) {
    const auto less = hn::BitCast(IntegerTag(), left) < hn::BitCast(IntegerTag(), right);
    return hn::IfThenElse(hn::RebindMask(BitsTag(), less), yes, no);
  }

  static HWY_INLINE Bits shift_left(Bits value, int by) { return hn::ShiftLeftSame(value, by); }
  static HWY_INLINE Bits shift_right(Bits value, int by) { return hn::ShiftRightSame(value, by); }

  static HWY_INLINE Bits bits_of(Float value) { return hn::BitCast(BitsTag(), value); }
  static HWY_INLINE Float from_bits(Bits bits) { return hn::BitCast(FloatTag(), bits); }
  static HWY_INLINE Float from_integer(Bits bits) {
    return hn::ConvertTo(FloatTag(), hn::BitCast(IntegerTag(), bits));
  }
};

// Calls body(lanes, column) over [0, width): whole vectors first, then single numbers.
template <class Body>
HWY_INLINE void for_each_column(std::size_t width, Body body) {
  std::size_t column = 0;
  for (; column + SimdLanes::kCount <= width; column += SimdLanes::kCount) {
    body(SimdLanes(), column);
  }
  for (; column < width; ++column) body(ScalarLanes(), column);
}

// Writes the rows of a matrix, past the cache if that is asked for and they are whole cache lines.
// That spares reading each line from memory only to overwrite it.
class RowWriter {
 public:
  HWY_INLINE RowWriter(const float* matrix, std::size_t width, Writes writes)
      : streams_(writes == Writes::past_cache &&
                 (reinterpret_cast<std::uintptr_t>(matrix) | width * sizeof(float)) % 64 == 0),
        width_(width) {}
  RowWriter(const RowWriter&) = delete;
  RowWriter& operator=(const RowWriter&) = delete;
  HWY_INLINE ~RowWriter() {
    if (streams_) hwy::FlushStream();
  }

  bool streams() const { return streams_; }

  // value(lanes, column) gives the numbers.
  template <class Value>
  HWY_INLINE void write(float* row, Value value) const {
    if (streams_) {
      for (std::size_t column = 0; column < width_; column += SimdLanes::kCount) {
        hn::Stream(value(SimdLanes(), column), SimdLanes::FloatTag(), row + column);
      }
    } else {
      for_each_column(width_, [&]<class L>(L lanes, std::size_t column)
                                  HWY_ATTR { L::store(value(lanes, column), row + column); });
    }
  }

 private:
  bool streams_;
  std::size_t width_;
};

// Asks for the first cache lines of a range. The hardware follows a longer one by itself.
HWY_INLINE void prefetch(const void* start, std::size_t bytes) {
  constexpr std::size_t kLine = 64;
  constexpr std::size_t kMostBytes = 1024;
  const auto* const first = static_cast<const char*>(start);
  bytes = bytes < kMostBytes ? bytes : kMostBytes;
  for (std::size_t offset = 0; offset < bytes; offset += kLine) __builtin_prefetch(first + offset);
  __builtin_prefetch(first + bytes - 1);
  asm volatile("");  // GCC drops a call to a function that does nothing but prefetch.
}

// How many rows of `bytes` each a loop should look ahead, to cover the latency of memory.
HWY_INLINE std::size_t prefetch_distance(std::size_t bytes) {
  return 2 + 10240 / (bytes + 64);
}

#include "schemas/splitting.h"

#include <utility>

#include "core/model/errors.h"

namespace embank {
namespace {

// More than a part's name, shape and pointers take.
constexpr std::size_t kPartOverhead = 1024;

template <class Message>
class Packer {
 public:
  explicit Packer(std::size_t max_bytes) : max_bytes_(max_bytes), room_(max_bytes) {}

  // Calls add(message, first, count) until all items are placed, and once if there are none.
  template <class Add>
  void pack(std::size_t items, std::size_t item_bytes, std::size_t fixed_bytes, Add add) {
    fixed_bytes += kPartOverhead;
    std::size_t first = 0;
    do {
      if (room_ < fixed_bytes + item_bytes && room_ < max_bytes_) {
        messages_.emplace_back();
        room_ = max_bytes_;
      }
      room_ -= std::min(room_, std::exchange(fixed_bytes, kPartOverhead));
      // An even count keeps float32 slices on whole words, which a message can refer to in place.
      const std::size_t fitting = std::max<std::size_t>(room_ / item_bytes / 2 * 2, 1);
      const std::size_t count = std::min(items - first, fitting);
      add(messages_.back(), first, count);
      room_ -= std::min(room_, count * item_bytes);
      first += count;
      if (first < items) room_ = 0;
    } while (first < items);
  }

  std::vector<Message> take() { return std::move(messages_); }

 private:
  std::size_t max_bytes_;
  std::size_t room_;
  std::vector<Message> messages_ = std::vector<Message>(1);
};

TablePart slice(const TablePart& part, std::size_t first, std::size_t count) {
  const auto rows_of = [&](const Array<const float>& matrix) {
    const std::size_t width = part.ids.empty() ? 0 : matrix.size() / part.ids.size();
    return matrix.slice(first * width, count * width);
  };
  TablePart result{part.table, part.ids.slice(first, count), rows_of(part.values), {}, part.step};
  for (const SlotValues& slot : part.slots)
    result.slots.push_back({slot.name, rows_of(slot.values)});
  if (!part.counts.empty()) result.counts = part.counts.slice(first, count);
  if (!part.last_steps.empty()) result.last_steps = part.last_steps.slice(first, count);
  return result;
}

}  // namespace

std::vector<MessageParts> split_parts(std::span<const TablePart> tables,
                                      std::span<const DensePart> dense, std::size_t max_bytes) {
  Packer<MessageParts> packer(max_bytes);
  for (const TablePart& part : tables) {
    const std::size_t id_bytes = part.ids.empty() ? 1 : payload_bytes(part) / part.ids.size();
    packer.pack(part.ids.size(), id_bytes, 0,
                [&](MessageParts& message, std::size_t first, std::size_t count) {
                  message.tables.push_back(slice(part, first, count));
                });
  }
  for (const DensePart& part : dense) {
    if (part.rows && part.rows->size_bytes() > max_bytes) {
      throw dense_error(part.name, "a gradient may address at most ", max_bytes / sizeof(Id),
                        " rows");
    }
    packer.pack(part.values.size(), sizeof(float), part.rows ? part.rows->size_bytes() : 0,
                [&](MessageParts& message, std::size_t first, std::size_t count) {
                  message.dense.push_back({part.name, part.shape, part.offset + first,
                                           part.values.slice(first, count),
                                           first == 0 ? part.rows : std::nullopt});
                });
  }
  return packer.take();
}

std::vector<std::vector<ReadSlice>> split_read(const Read& read, std::size_t max_bytes) {
  Packer<std::vector<ReadSlice>> packer(max_bytes);
  for (std::size_t part = 0; part < read.parts.size(); ++part) {
    packer.pack(read.parts[part].ids.size(), std::max(sizeof(Id), read.parts[part].bytes_per_id), 0,
                [&](std::vector<ReadSlice>& message, std::size_t first, std::size_t count) {
                  message.push_back({part, first, count});
                });
  }
  return packer.take();
}

}  // namespace embank

#include "tests/fuzz/mutations.h"

#include <bit>

extern "C" std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t most);

namespace embank::fuzz {
namespace {

constexpr std::size_t kWordBytes = sizeof(std::uint64_t);

// Keys and values that a seed may lack.
const Json& json_vocabulary() {
  static const Json all = Json::parse(R"({
    "dim": 3, "dtype": "float16", "shards": 3, "device": "gpu", "vocabulary_size": 4, "seed": 1,
    "admit_after": 2, "max_pending": 1, "ttl_steps": 1, "max_rows": 2, "combiner": "sum",
    "imported": {"least_vocabulary": 9}, "optimizer": "ftrl", "initializer": "normal",
    "kind": "rowwise_adagrad", "flavor": "tensorflow", "momentum": 0.5, "nesterov": true,
    "amsgrad": true, "slot_initial": {"m": "ones"}, "lr": 1e30, "parent": null, "dense": null,
    "0.ids": "I64", "0.removed": "U64", "0.pending": "U32", "0.last_steps": "F16", "1.ids": "BF16",
    "1.values": "F32", "padding.1": "U8", "shape": [0, 4294967296], "name": "imported/x"})");
  return all;
}

struct JsonNode {
  Json* value = nullptr;
  Json* parent = nullptr;
  std::string key;
};

std::vector<JsonNode> nodes_of(Json& root) {
  std::vector<JsonNode> nodes{{&root}};
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    Json* const parent = nodes[i].value;
    if (!parent->is_structured()) continue;
    for (const auto& item : parent->items()) nodes.push_back({&item.value(), parent, item.key()});
  }
  return nodes;
}

void mutate_in_kind(Json& value, Dice& dice) {
  if (value.is_boolean()) {
    value = !value.get<bool>();
  } else if (value.is_string()) {
    mutate_bytes(value.get_ref<std::string&>());
  } else if (value.is_number_integer()) {
    value = awkward_number(value.get<std::uint64_t>(), dice);
  } else if (value.is_array() && !value.empty()) {
    value.push_back(Json(dice.pick(value)));
  } else if (value.is_object()) {
    const auto entry = std::next(json_vocabulary().begin(),
                                 static_cast<std::ptrdiff_t>(dice.below(json_vocabulary().size())));
    value[entry.key()] = value.empty() || !dice.one_in(3) ? *entry : Json(dice.pick(value));
  } else {
    static constexpr std::array kReals{0.0, -1.0, 0.5, 1.0, 1e-300, 3e38, 1e300, -1e300};
    value = dice.pick(kReals);
  }
}

}  // namespace

std::uint64_t word_at(std::string_view bytes, std::size_t offset) {
  std::uint64_t word = 0;
  if (offset < bytes.size()) bytes.copy(reinterpret_cast<char*>(&word), kWordBytes, offset);
  return word;
}

std::string word_bytes(std::uint64_t word) {
  return {reinterpret_cast<const char*>(&word), kWordBytes};
}

void mutate_bytes(std::string& bytes) {
  constexpr std::size_t kMostAdded = 256;
  const std::size_t size = bytes.size();
  bytes.resize(size + kMostAdded);
  bytes.resize(LLVMFuzzerMutate(bytes.data(), size, bytes.size()));
}

std::uint64_t awkward_number(std::uint64_t old, Dice& dice) {
  const std::uint64_t nudge = dice.below(3) - 1;
  const std::array choices{dice.below(2),  dice.below(9),
                           old + 1,        old - 1,
                           ~dice.below(3), (std::uint64_t{1} << dice.below(64)) + nudge};
  return dice.pick(choices);
}

void mutate_words(std::string& bytes, Dice& dice) {
  const std::size_t words = bytes.size() / kWordBytes;
  if (words == 0 || dice.one_in(6)) return mutate_bytes(bytes);
  const std::size_t at = dice.below(words) * kWordBytes;
  const std::string some =
      bytes.substr(dice.below(words) * kWordBytes, kWordBytes << dice.below(3));
  static constexpr std::array<std::uint64_t, 3> kNotFinite{0x7ff8'0000'7fc0'0000,
                                                           0xfff0'0000'0000'0000, 0x7f80'0000};
  switch (dice.below(12)) {
    case 0:
      return void(bytes.erase(at, some.size()));
    case 1:
      return void(bytes.insert(at, some));
    case 2:
      return void(bytes.replace(at, some.size(), some));
    case 3:
      return void(bytes.replace(at, kWordBytes, word_bytes(dice.pick(kNotFinite))));
    default:
      bytes.replace(at, kWordBytes, word_bytes(awkward_number(word_at(bytes, at), dice)));
  }
}

void mutate_json(Json& root, Dice& dice) {
  std::vector<JsonNode> nodes = nodes_of(root);
  const JsonNode node = dice.pick(nodes);
  static const Json misfits = Json::parse(R"([null, -1, 1e300, 0.5, "", [], {}, true])");
  switch (dice.below(12)) {
    case 0:
      if (node.parent == nullptr) return;
      return node.parent->is_array() ? node.parent->erase(std::stoul(node.key))
                                     : void(node.parent->erase(node.key));
    case 1:
      *node.value = dice.pick(dice.one_in(2) ? misfits : json_vocabulary());
      return;
    case 2:
    case 3:
      // Another table's spec, say, or another file's name.
      std::erase_if(nodes, [&](const JsonNode& other) { return other.key != node.key; });
      [[fallthrough]];
    case 4:
      *node.value = Json(*dice.pick(nodes).value);
      return;
    default:
      mutate_in_kind(*node.value, dice);
  }
}

void mutate_json_text(std::string& text, Dice& dice) {
  Json json;
  if (dice.one_in(10) || failure_of([&] { json = parse_long_json(text); })) {
    return mutate_bytes(text);
  }
  mutate_json(json, dice);
  text = to_text(json, 0) + "\n";
}

}  // namespace embank::fuzz

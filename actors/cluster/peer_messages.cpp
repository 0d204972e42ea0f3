#include "actors/cluster/peer_messages.h"

#include "core/model/options.h"
#include "core/model/spec_json.h"
#include "storage/wal/coding.h"

namespace embank {
namespace {

using coding::code;
using coding::code_numbers;
using coding::Decoder;
using coding::Encoder;

constexpr std::uint64_t kProtocolVersion = 2;

void code_files(auto& coder, auto& files) {
  coder.list(files, [&](auto& file) { code(coder, file.name, file.size, file.checksum); });
}

void code_share(auto& coder, auto& share) {
  code(coder, share.checkpoint, share.node, share.failure, share.disk_full);
  coder.list(share.tables, [&](auto& shards) {
    coder.list(shards, [&](auto& shard) {
      code(coder, shard.first_partition, shard.end_partition, shard.rows, shard.removed,
           shard.pending);
      code_files(coder, shard.files);
    });
  });
  code_files(coder, share.dense);
}

void code_heartbeat(auto& coder, auto& heartbeat) {
  code(coder, heartbeat.incarnation, heartbeat.serial, heartbeat.nonce, heartbeat.store,
       heartbeat.folder_id, heartbeat.stamp.epoch, heartbeat.stamp.version, heartbeat.last_restore,
       heartbeat.logged, heartbeat.checkpoint, heartbeat.reloaded_for, heartbeat.loading,
       heartbeat.lost_part, heartbeat.missed_append, heartbeat.leaving, heartbeat.failure,
       heartbeat.oldest_ticket, heartbeat.published, heartbeat.log_bytes, heartbeat.progress,
       heartbeat.made_in, heartbeat.accepts_loss, heartbeat.log_is_lost);
  code_numbers(coder, heartbeat.expired);
  coder.maybe(heartbeat.share, [&](auto& share) { code_share(coder, share); });
}

void code_append(auto& coder, auto& append, auto code_one_decision) {
  code(coder, append.incarnation, append.epoch, append.serial, append.heard, append.nonce,
       append.order_id, append.reason, append.after, append.void_after, append.published,
       append.checkpoint_error, append.may_leave, append.keeps_log);
  coder.choice(append.order, Append::Order::follow);
  coder.maybe(append.identity, [&](auto& identity) {
    coder(identity.store);
    coding::code_history(coder, identity.history);
  });
  coder.list(append.decisions, code_one_decision);
  code_numbers(coder, append.voids);
  coder.maybe(append.marker, [&](auto& marker) {
    code(coder, marker.checkpoint, marker.version, marker.parent, marker.owed);
  });
}

Decoder decoder_of(const std::string& bytes) {
  return Decoder(Array<const std::byte>::borrow(bytes_of(bytes)));
}

}  // namespace

std::string encode(const Heartbeat& heartbeat) {
  Encoder encoder;
  code_heartbeat(encoder, heartbeat);
  return encoder.take_fields();
}

// A commit request's arrays are empty, so the fields are the whole message.
std::string encode(const Append& append, NodeNumber to) {
  Encoder encoder;
  code_append(encoder, append, [&](const std::shared_ptr<const Decision>& decision) {
    code_decision(encoder, *decision, decision->parts_on(to));
  });
  return encoder.take_fields();
}

Heartbeat decode_heartbeat(const std::string& bytes) {
  Decoder decoder = decoder_of(bytes);
  Heartbeat heartbeat;
  code_heartbeat(decoder, heartbeat);
  return heartbeat;
}

Append decode_append(const std::string& bytes) {
  Decoder decoder = decoder_of(bytes);
  Append append;
  code_append(decoder, append, [&](std::shared_ptr<const Decision>& slot) {
    Decision decision;
    code_decision(decoder, decision);
    slot = std::make_shared<Decision>(std::move(decision));
  });
  return append;
}

std::string terms_of(const StoreSettings& settings) {
  Json terms{{"the protocol version", kProtocolVersion},
             {"the number of nodes", settings.cluster.nodes().size()}};
  for (std::size_t i = 0; i < settings.cluster.nodes().size(); ++i) {
    terms[concat("the name of node ", i + 1)] = settings.cluster.nodes()[i].name;
    terms[concat("the address of node ", quote(settings.cluster.nodes()[i].name))] =
        settings.cluster.nodes()[i].address;
  }
  const Json training = as_json(settings.training);
  for (const auto& item : training.items()) terms["[training] " + item.key()] = item.value();
  const StorageSettings& storage = settings.storage;
  terms["having a data_dir"] = !storage.data_dir.empty();
  terms["having a [checkpoint] dir"] = storage.has_checkpoints();
  terms["[storage] durability"] = durability_name(storage.durability);
  terms["[limits] max_push_bytes"] = settings.max_push_bytes;
  return to_text(terms);
}

std::string difference_in_terms(const std::string& of_lead, const std::string& of_member) {
  const Json lead = Json::parse(of_lead);
  const Json member =
      is_nested_too_deeply(of_member) ? Json() : Json::parse(of_member, nullptr, false);
  for (const auto& item : lead.items()) {
    const Json other = member.is_object() ? member.value(item.key(), Json()) : Json();
    if (other == item.value()) continue;
    const auto shown = [](const Json& value) {
      return value.is_null() ? "not set" : printable(to_text(value));
    };
    return concat("its layout differs from the lead's: ", item.key(), " is ", shown(other),
                  ", and for the lead ", shown(item.value()));
  }
  return "";
}

}  // namespace embank

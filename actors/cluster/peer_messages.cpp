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

void code_report(auto& coder, auto& report) {
  code(coder, report.incarnation, report.serial, report.nonce, report.store, report.folder_id,
       report.stamp.epoch, report.stamp.version, report.last_restore, report.logged,
       report.checkpoint, report.reloaded_for, report.loading, report.lost_part, report.missed_feed,
       report.leaving, report.failure, report.oldest_ticket, report.published, report.log_bytes,
       report.progress, report.made_in, report.accepts_loss, report.log_is_lost);
  code_numbers(coder, report.expired);
  coder.maybe(report.share, [&](auto& share) { code_share(coder, share); });
}

void code_feed(auto& coder, auto& feed, auto code_one_decision) {
  code(coder, feed.incarnation, feed.epoch, feed.serial, feed.heard, feed.nonce, feed.order_id,
       feed.reason, feed.after, feed.void_after, feed.published, feed.checkpoint_error,
       feed.may_leave, feed.keeps_log);
  coder.choice(feed.order, Feed::Order::follow);
  coder.maybe(feed.belonging, [&](auto& belonging) {
    coder(belonging.store);
    coding::code_history(coder, belonging.history);
  });
  coder.list(feed.decisions, code_one_decision);
  code_numbers(coder, feed.voids);
  coder.maybe(feed.marker, [&](auto& marker) {
    code(coder, marker.checkpoint, marker.version, marker.parent, marker.owed);
  });
}

Decoder decoder_of(const std::string& bytes) {
  return Decoder(Array<const std::byte>::borrow(bytes_of(bytes)));
}

}  // namespace

std::string encode(const Report& report) {
  Encoder encoder;
  code_report(encoder, report);
  return encoder.take_fields();
}

// An outline's arrays are empty, so the fields are the whole message.
std::string encode(const Feed& feed, NodeNumber to) {
  Encoder encoder;
  code_feed(encoder, feed, [&](const std::shared_ptr<const Decision>& decision) {
    code_decision(encoder, *decision, decision->parts_on(to));
  });
  return encoder.take_fields();
}

Report decode_report(const std::string& bytes) {
  Decoder decoder = decoder_of(bytes);
  Report report;
  code_report(decoder, report);
  return report;
}

Feed decode_feed(const std::string& bytes) {
  Decoder decoder = decoder_of(bytes);
  Feed feed;
  code_feed(decoder, feed, [&](std::shared_ptr<const Decision>& slot) {
    Decision decision;
    code_decision(decoder, decision);
    slot = std::make_shared<Decision>(std::move(decision));
  });
  return feed;
}

std::string terms_of(const StoreSettings& settings) {
  Json terms{{"the protocol version", kProtocolVersion},
             {"the number of nodes", settings.nodes.size()}};
  for (std::size_t i = 0; i < settings.nodes.size(); ++i) {
    terms[concat("the name of node ", i + 1)] = settings.nodes[i].name;
    terms[concat("the address of node ", quote(settings.nodes[i].name))] =
        settings.nodes[i].address;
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

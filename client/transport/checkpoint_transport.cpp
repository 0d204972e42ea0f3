#include "base/cpu.h"
#include "client/transport/transport.h"
#include "core/model/errors.h"
#include "core/specs/spec_changes.h"
#include "embank/client.h"
#include "storage/checkpoint/checkpoint_table.h"

namespace embank {
namespace {

// Answers a client's reads from a checkpoint, as a node would, and refuses its changes.
class CheckpointTransport final : public UniformTransport<CheckpointTransport> {
 public:
  explicit CheckpointTransport(std::shared_ptr<const CheckpointChain> chain)
      : chain_(std::move(chain)), manifest_(chain_->newest().manifest), stamp_(manifest_.stamp()) {
    for (const StoredTable& table : manifest_.tables)
      tables_.try_emplace(table.spec.name, *chain_, table);
  }

  bool is_in_process() const override { return true; }

  Welcome attempt(const Hello&, const CallContext&) { return {stamp_, 1}; }

  Description attempt(const Describe& request, const CallContext&) {
    const auto find = [&](const std::string& name) {
      TableInfo info = info_of(name);
      if (request.usage) {
        info.shards.resize(info.spec.shards.value());
        info.shards[0].rows = table(name).size();
      }
      return info;
    };
    Description reply{stamp_};
    describe(
        request, reply, [&] { return manifest_.contents(); }, find);
    return reply;
  }

  ReadReply attempt(const Read& request, const CallContext&) {
    check_reached(request.min_version);
    const StandardFloatMode float_mode;
    ReadReply reply{stamp_};
    ReadAllocator results(request, reply);
    for (const ReadPart& part : request.parts) {
      CheckpointTable& own = table(part.table.name);
      const ReadResult& result = results.add(part, own.stored().spec);
      request.kind == ReadKind::contains ? own.contains(part.ids, result.present.data())
                                         : own.read(part.ids, result.rows);
    }
    return reply;
  }

  ScanReply attempt(const Scan& request, const CallContext&) {
    const StandardFloatMode float_mode;
    ScanReply reply{stamp_, {}, request.cursor};
    reply.rows = table(request.table.name).scan(request.shard, reply.cursor);
    return reply;
  }

  DenseReply attempt(const ReadDense& request, const CallContext&) {
    check_reached(request.min_version);
    if (!manifest_.dense)
      throw Error(ErrorKind::not_found, "the checkpoint has no dense parameters");
    DenseReply reply{stamp_, wants_values(request, manifest_.dense->changed_at)};
    if (!reply.changed) return reply;
    chain_->reader().read_dense({}, 0, [&](Tensor each, const Array<float>& /*slots*/) {
      reply.tensors.push_back(std::move(each));
    });
    return reply;
  }

  // create_table finds a table, so that a model's layers can be built on a checkpoint.
  ChangeReply attempt(const Change& request, const CallContext&) {
    const auto* const create = request.as<CreateTable>();
    if (create == nullptr || create->is_draft) throw read_only();
    const auto found = std::make_shared<TableInfo>(info_of(create->spec.name));
    check_same_table(found->spec, *create);
    return {.stamp = stamp_, .version = stamp_.version, .table = found};
  }

  template <class Request>
  typename Request::Reply attempt(const Request&, const CallContext&) {
    throw read_only();
  }

 private:
  static Error read_only() { return invalid_argument("a checkpoint is read-only"); }

  TableInfo info_of(const std::string& name) { return table(name).stored().info(); }

  void check_reached(Version version) const {
    if (version <= stamp_.version) return;
    throw invalid_argument("min_version is ", version, ", but the checkpoint is of version ",
                           stamp_.version);
  }

  CheckpointTable& table(const std::string& name) {
    const auto found = tables_.find(name);
    if (found != tables_.end()) return found->second;
    throw Error(ErrorKind::not_found, concat("table ", quote(name), " is not in the checkpoint"));
  }

  std::shared_ptr<const CheckpointChain> chain_;
  const Manifest& manifest_;
  Stamp stamp_;
  std::map<std::string, CheckpointTable> tables_;
};

}  // namespace

Store Checkpoint::store() const {
  return {std::make_shared<CheckpointTransport>(chain_), options_};
}

}  // namespace embank
